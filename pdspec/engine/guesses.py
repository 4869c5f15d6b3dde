"""The host's part in speculation: n-gram guesses, forced tokens, fusion, calibration and grammar masks."""

from collections import Counter, defaultdict
from itertools import accumulate

from pdspec.core.plan import Tree, Work
from pdspec.core.worker import Acceptance
from pdspec.drafting.calibration import Calibration, depths, reorder
from pdspec.drafting.fusion import fuse
from pdspec.drafting.monitor import AcceptanceMonitor
from pdspec.drafting.ngram import NgramDrafter
from pdspec.sampling.constraint import Constraint
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.speculation import Speculation

_MODEL, _NGRAM, _FUSED = "model", "ngram", "fused"
_SURVEYED_AT_ONCE = 4


class Guesses:
    def __init__(self, speculation: Speculation, ngram: NgramDrafter | None, most: int) -> None:
        self.constraints: dict[Sequence, Constraint] = {}
        self._speculation = speculation
        self._ngram = ngram
        self._most = most
        self._monitor = AcceptanceMonitor()
        self._calibrations: defaultdict[tuple[str, bool], Calibration] = defaultdict(Calibration)
        self._claims: dict[Sequence, dict[str, Tree]] = {}  # each drafter's own tree for the step under way
        self._surveyed: dict[Sequence, int] = {}  # the depth of its tree
        self._reached: Counter[tuple[str, int]] = Counter()
        self._accepted: Counter[tuple[str, int]] = Counter()

    @property
    def need_tokens(self) -> bool:
        """Whether the next step cannot be planned until the last one has been read."""
        return bool(self.constraints or (self._ngram and self._speculation.enabled))

    def propose(self, running: list[Sequence]) -> None:
        """Gives each decoding request its guesses and their chances."""
        decoding = [s for s in running if not s.flights and s.decoding and self._speculation.wanted(s)]
        matches = [Tree()] * len(decoding)
        if self._ngram and decoding:
            matches = self._ngram.propose([s.tokens for s in decoding], [s.request.cache_salt for s in decoding])
        for sequence, match in zip(decoding, matches, strict=True):
            if depth := self._surveyed.pop(sequence, 0):
                self._survey(sequence, match, depth)
            constraint = self.constraints.get(sequence)
            claims = self._claims[sequence] = dict[str, Tree]()
            if match.tokens or constraint:
                tree = self._merge(sequence, sequence.drafted, match, claims)
                if constraint:
                    tree = fuse(constraint.prune(tree), constraint.forced(self._most), self._most)
                sequence.proposed, sequence.offered = tree, list(tree.chances)

    def masks(self, sequence: Sequence, work: Work) -> bytes:
        constraint = self.constraints.get(sequence)
        return constraint.masks(sequence.tree, work.guesses) if constraint and work.samples else b""

    def order_survey(self, batch: list[Sequence]) -> None:
        """Notes, as a step is launched, which of its trees the budget wants to hear about."""
        budget = self._speculation.budget
        if budget and budget.surveying:
            drafting = [sequence for sequence in batch[:_SURVEYED_AT_ONCE] if sequence.flights[-1].drafts]
            self._surveyed |= dict.fromkeys(drafting, self._speculation.depth)

    def landed(self, sequence: Sequence, work: Work, tokens: list[int], drafted: Tree) -> None:
        """Judges the step's guesses by the tokens that it committed, and takes the draft model's next ones."""
        claims = self._claims.pop(sequence, None) or {_MODEL: sequence.drafted}
        self._monitor.observe(sequence.drafted, tokens)
        if work.guesses:
            self._count(next(reversed(claims)), sequence.tree, work.guesses, tokens)
        for drafter, tree in claims.items() if self._speculation.budget else ():
            self._calibration(sequence, drafter).observe(tree, tokens)
        sequence.drafted, sequence.proposed = drafted, None
        # The device has this tree in the drafter's order, and verifies a prefix of it.
        sequence.offered = list(accumulate(self._chances(sequence, _MODEL, drafted), min))
        if sequence.flights and (depth := self._surveyed.pop(sequence, 0)):
            self._survey(sequence, Tree(), depth)
        self.extend(sequence, tokens)

    def extend(self, sequence: Sequence, new: list[int]) -> None:
        """The request has just gained these tokens."""
        self.learn(sequence, len(new))
        if constraint := self.constraints.get(sequence):
            constraint.advance(new)
            if not constraint.active:
                del self.constraints[sequence]

    def learn(self, sequence: Sequence, new: int) -> None:
        if self._ngram and new and sequence.route is not Route.OUTBOUND:
            self._ngram.learn(sequence.tokens, new, sequence.request.cache_salt)

    def forget(self, sequence: Sequence) -> None:
        for table in (self.constraints, self._claims, self._surveyed):
            table.pop(sequence, None)

    def flush(self) -> None:
        if self._ngram:
            self._ngram.reset()

    def acceptance(self) -> tuple[Acceptance, ...]:
        return tuple(
            Acceptance(*key, count, self._accepted[key]) for key, count in sorted(self._reached.copy().items())
        )

    def _merge(self, sequence: Sequence, drafted: Tree, match: Tree, claims: dict[str, Tree]) -> Tree:
        def trusted(drafter: str, tree: Tree) -> Tree:
            claims[drafter] = tree
            return reorder(tree, self._chances(sequence, drafter, tree)) if self._speculation.budget else tree

        if drafted.tokens and match.tokens:
            return trusted(_FUSED, fuse(trusted(_MODEL, drafted), trusted(_NGRAM, match), self._most))
        return trusted(_MODEL, drafted) if drafted.tokens else trusted(_NGRAM, match)

    def _survey(self, sequence: Sequence, match: Tree, deepest: int) -> None:
        assert self._speculation.budget
        if sequence.drafted.tokens:
            cuts = {depth: _cut(sequence.drafted, depth) for depth in range(deepest + 1)}
            self._speculation.budget.survey(
                {d: list(self._merge(sequence, cut, match, {}).chances) for d, cut in cuts.items()}
            )

    def _chances(self, sequence: Sequence, drafter: str, tree: Tree) -> list[float]:
        budget = self._speculation.budget
        return self._calibration(sequence, drafter).apply(tree) if budget and tree.tokens else list(tree.chances)

    def _calibration(self, sequence: Sequence, drafter: str) -> Calibration:
        return self._calibrations[drafter, sequence.request.sampling.temperature > 0]

    def _count(self, drafter: str, tree: Tree, guesses: int, tokens: list[int]) -> None:
        node = 0
        for depth, token in enumerate(tokens, 1):
            children = {tree.tokens[i]: i + 1 for i, parent in enumerate(tree.parents[:guesses]) if parent == node}
            self._reached[drafter, depth] += bool(children)
            if not (node := children.get(token, 0)):
                return
            self._accepted[drafter, depth] += 1


def _cut(tree: Tree, depth: int) -> Tree:
    kept = [i for i, each in enumerate(depths(tree)) if each <= depth]
    node_of = {0: 0} | {old + 1: new for new, old in enumerate(kept, 1)}
    return Tree(
        [tree.tokens[i] for i in kept], [node_of[tree.parents[i]] for i in kept], [tree.chances[i] for i in kept]
    )
