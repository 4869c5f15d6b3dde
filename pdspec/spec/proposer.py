"""The host's part in speculation: n-gram guesses, fusion and forced tokens, for a whole batch at a time."""

import time
from dataclasses import dataclass, field

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.config import NgramConfig
from pdspec.core.step import Flags, Floats, Ints, Outcomes, Phase, Plan, Tree
from pdspec.engine.masks import Masker
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.steps import Committed
from pdspec.scheduling.table import RequestTable
from pdspec.spec.host_budget import HostBudget
from pdspec.spec.ngram import NgramDrafter
from pdspec.spec.policy import Speculation
from pdspec.spec.record import Source, TrackRecord

_SURVEYED_AT_ONCE = 4
_NO_SEATS = np.zeros(0, np.int64)


@dataclass(slots=True)
class Proposal:
    """The trees of one step. Arrays are by seat."""

    trees: Forest
    planted: Flags  # whether the host made it. If not, it is the draft model's, which the device has
    sources: Ints
    on_time: Ints  # the seats for which the host knew the last tokens, and tried to guess
    claims: dict[Source, Forest] = field(default_factory=dict)  # each drafter's own trees, to calibrate it by
    surveyed: Ints = field(default_factory=lambda: _NO_SEATS)


class Guesses:
    def __init__(
        self, speculation: Speculation, table: RequestTable, ngram: NgramConfig | None, masker: Masker
    ) -> None:
        seats = len(table.running)
        self.host = HostBudget(seats)
        self.learning = False  # whether a request waits for the trie, so that another turn is due
        self._speculation = speculation
        self._budget = speculation.budget
        self._table = table
        self._masker = masker
        self._ngram = NgramDrafter(ngram, seats, in_order=not self._budget) if ngram else None
        self._most = speculation.most_guesses
        self._columns = np.arange(self._most)
        self._model = Forest(seats)  # the draft model's latest trees that the host has read
        self._model_chances = np.zeros((seats, self._most), np.float32)  # as calibrated, and guessed beyond their ends
        self._usual_chances = (0.6 / (1 + self._columns)).astype(np.float32)
        self._latest = self.nothing()  # of the last step that verified trees
        self._lone: Sequence | None = None  # a request that has had the worker to itself so far
        self._survey_due = _NO_SEATS
        self._survey_depth = 0
        self.record = TrackRecord(table.sampled, calibrated=bool(self._budget))

    def seat(self, sequence: Sequence, alone: bool) -> None:
        if not self._most:
            return
        seat = sequence.seat
        self._lone = sequence if alone else None
        self._model.set(seat, (), (), ())
        self._model_chances[seat] = self._usual_chances
        self.host.seat(seat)
        if self._ngram and sequence.route is not Route.OUTBOUND:
            self._ngram.seat(seat, sequence.tokens, sequence.request.cache_salt)

    def first_token(self, sequence: Sequence) -> None:
        """Another worker has given a reserved request its first token."""
        if self._ngram and sequence.seat >= 0:
            self._ngram.extend(np.array([sequence.seat]), np.array([sequence.tokens[-1:]]), np.ones(1, np.int64))

    def flush(self) -> None:
        if self._ngram:
            self._ngram.reset()

    def nothing(self) -> Proposal:
        seats = len(self._table.running)
        return Proposal(Forest(seats), np.zeros(seats, bool), np.zeros(seats, np.int64), _NO_SEATS)

    def worth_waiting(self) -> bool:
        """Whether to read the pending step before planning the next, so that the host can guess on time."""
        matching = self._ngram and self.host.proposes
        if not self._most or not (matching or self._masker):
            return False
        decoding, _ = self._table.active()
        seats = decoding[self._speculation.wanted(self._table, decoding)]
        if not matching:
            seats = seats[self._table.constrained[seats]]
        if not self._budget:
            return 0 < len(seats) == len(decoding)
        return self.host.waits(seats, len(decoding))

    def propose(self) -> Proposal:
        """Puts each decoding request's offers in the table."""
        if not self._most:
            return self._latest
        table = self._table
        proposal = self.nothing()
        table.offer_sizes[:] = 0
        self._await_trie()
        decoding, _ = table.active()
        seats = decoding[self._speculation.wanted(table, decoding)]
        if not len(seats):
            return proposal
        settled = table.settled(seats)
        fresh = seats[settled]
        if self._speculation.needs.tree:
            table.offers[seats] = self._model_chances[seats]
            table.offer_sizes[seats] = np.where(settled, self._model.sizes(seats), table.pending_drafts[seats])

        if self._ngram and self.host.proposes:
            began = time.perf_counter()
            proposal.on_time = fresh
            self._match(proposal, self._ngram, fresh, len(seats))
            self._look_ahead(proposal, self._ngram, seats[~settled], len(seats))
            if self._budget:
                self.host.proposed(time.perf_counter() - began)
        self._survey(proposal)
        if self._masker:
            self._refine(proposal, fresh[table.constrained[fresh]])
        return proposal

    def plant(self, proposal: Proposal, plan: Plan) -> None:
        """Adds to a plan the trees that the host made, as far as it verifies them."""
        if not self._most:
            return
        self._latest = proposal
        work = plan.work
        planted = proposal.planted[work.seats]
        if (guesses := work.guesses * planted).any():
            plan.nodes = proposal.trees.nodes(work.seats, guesses)
        if self._budget:
            self._account(proposal, plan, guesses)
            if self._budget.surveying:
                proposal.surveyed = work.seats[work.drafts > 0][:_SURVEYED_AT_ONCE]

    def tree(self, proposal: Proposal, seat: int) -> Tree:
        """What a seat verifies in the oldest pending step."""
        return Tree(*(proposal.trees if proposal.planted[seat] else self._model).get(seat))

    def landed(self, proposal: Proposal, plan: Plan, committed: Committed, outcomes: Outcomes) -> None:
        """Judges the step's guesses by the tokens that it committed, and takes the draft model's next ones."""
        if not self._most:
            return
        seats = plan.work.seats
        tokens = outcomes.tokens
        counts = committed.counts
        if self._ngram:
            self._ngram.extend(seats, tokens, counts * ~self._table.outbound[seats])
        if self._speculation.needs.tree:
            proposal.claims[Source.MODEL] = self._model
        if plan.work.guesses.any():
            verified = self._verified(proposal, seats)
            self.record.count(verified, proposal.sources[seats], seats, plan.work.guesses, tokens, counts)
        self.record.judge(proposal.claims, seats, tokens, counts)
        if self._speculation.needs.tree:
            self._take_model_trees(plan, committed, outcomes)
            if plan.phase is not Phase.RESUME:
                self._survey_due = proposal.surveyed
                self._survey_depth = plan.depth

    def _take_model_trees(self, plan: Plan, committed: Committed, outcomes: Outcomes) -> None:
        seats = plan.work.seats
        self.record.monitor(self._model, seats, outcomes.tokens, committed.counts)
        live = committed.live
        seats = seats[live]
        sizes = outcomes.tree_sizes[live]
        columns = outcomes.tree_tokens[live], outcomes.tree_parents[live], outcomes.tree_chances[live]
        self._model.assign(seats, sizes, *columns)
        # The device has these trees in the drafter's order, and verifies a prefix of each.
        chances = self.record.trusted(Source.MODEL, self._model, seats, rank=False).chances(seats, self._most)
        # While a request's next tree is still growing, the chances of this one stand in for it.
        padded = np.where(self._columns < sizes[:, None], chances, self._usual_chances)
        self._model_chances[seats] = np.minimum.accumulate(padded, axis=1)

    def _await_trie(self) -> None:
        """Without a budget, a lone request's guesses must not depend on timing. It holds nobody up by waiting."""
        if not self._ngram or self._budget:
            return
        was_learning = self.learning
        caught_up = self._ngram.catch_up()
        lone = self._lone
        self.learning = not caught_up and lone is not None and lone.seat >= 0 and lone.answering
        if was_learning:
            self._table.paused[:] = False
        if lone and self.learning:
            self._table.paused[lone.seat] = True

    def _match(self, proposal: Proposal, ngram: NgramDrafter, seats: Ints, batch: int) -> None:
        if not len(seats):
            return
        matches = proposal.claims[Source.NGRAM] = ngram.propose(seats, batch)
        seats = seats[matches.sizes(seats) > 0]
        trusted = self.record.trusted(Source.NGRAM, matches, seats)
        self._offer(proposal, Source.NGRAM, trusted, seats)
        if self._speculation.needs.tree:
            both = seats[self._model.sizes(seats) > 0]
            fused = self.record.trusted(Source.MODEL, self._model, both).fuse(trusted, both, self._most)
            proposal.claims[Source.FUSED] = fused
            self._offer(proposal, Source.FUSED, self.record.trusted(Source.FUSED, fused, both), both)

    def _look_ahead(self, proposal: Proposal, ngram: NgramDrafter, seats: Ints, batch: int) -> None:
        """Guesses for requests whose last tokens are still on the device. A wrong guess at those costs only rows."""
        table = self._table
        seats = seats[table.promised[seats] == 1]
        if not len(seats):
            return
        pending = self._verified(self._latest, seats)
        matches = ngram.propose_ahead(seats, batch, pending, table.pending_guesses[seats])
        proposal.claims[Source.AHEAD] = matches
        trusted = self.record.trusted(Source.AHEAD, matches, seats)
        expected = trusted.chances(seats, self._most).sum(1)
        better = expected > self._expected(table.offers[seats], table.offer_sizes[seats])
        self._offer(proposal, Source.NGRAM, trusted, seats[better])

    def _refine(self, proposal: Proposal, seats: Ints) -> None:
        if not len(seats):
            return
        table = self._table
        trees = {table.sequences[seat]: self.tree(proposal, seat) for seat in seats.tolist()}
        refined = self._masker.refine(trees, self._most)
        for sequence in trees:
            if tree := refined.get(sequence):
                proposal.trees.set(sequence.seat, tree.tokens, tree.parents, tree.chances)
            else:
                table.paused[sequence.seat] = True
        from_nobody = seats[~proposal.planted[seats] & (self._model.sizes(seats) == 0)]
        proposal.sources[from_nobody] = Source.NGRAM
        if not len(proposal.on_time):
            proposal.on_time = seats
        self._offer(proposal, None, proposal.trees, seats)

    def _offer(self, proposal: Proposal, source: Source | None, forest: Forest, seats: Ints) -> None:
        if source is not None:
            proposal.trees.copy(forest, seats)
            proposal.sources[seats] = source
        proposal.planted[seats] = True
        self._table.offers[seats] = forest.chances(seats, self._most)
        self._table.offer_sizes[seats] = forest.sizes(seats)

    def _verified(self, proposal: Proposal, seats: Ints) -> Forest:
        """The trees of the oldest pending step, the draft model's too."""
        if self._speculation.needs.tree:
            proposal.trees.copy(self._model, seats[~proposal.planted[seats]])
        return proposal.trees

    def _account(self, proposal: Proposal, plan: Plan, guesses: Ints) -> None:
        """Credits the host with what its trees are expected to gain over the draft model's."""
        assert self._budget
        bargain = self._budget.last
        seats = plan.work.seats
        shares = np.zeros(len(self._table.running))
        saved = 0.0
        if plan.nodes is not None:
            expected = self._expected(self._table.offers[seats], guesses)
            without = self._expected(self._model_chances[seats], np.minimum(guesses, self._model.sizes(seats)))
            gained = np.maximum(expected - without, 0)
            shares[seats] = gained / (1 + expected)
            saved = bargain.saved_seconds * float(gained.sum()) / bargain.tokens
        self.host.gained(proposal.on_time, shares[proposal.on_time])
        self.host.stepped(bargain.seconds, saved)

    def _expected(self, chances: Floats, guesses: Ints) -> Floats:
        """The accepted guesses, if each request verifies so many."""
        expected: Floats = (chances * (self._columns < guesses[:, None])).sum(1)
        return expected

    def _survey(self, proposal: Proposal) -> None:
        """Tells the budget what some new trees would have been worth at each depth."""
        due = self._survey_due
        self._survey_due = _NO_SEATS
        if not self._budget or not len(due):
            return
        seats = due[self._table.running[due] & (self._model.sizes(due) > 0)]
        matches = self.record.trusted(Source.NGRAM, proposal.claims.get(Source.NGRAM, Forest(due.max() + 1)), seats)
        both = seats[matches.sizes(seats) > 0]
        by_depth = {0: matches}
        for depth in range(1, self._survey_depth + 1):
            trees = by_depth[depth] = self.record.trusted(Source.MODEL, self._model.cut(seats, depth), seats)
            trees.copy(self.record.trusted(Source.FUSED, trees.fuse(matches, both, self._most), both), both)
        for seat in seats.tolist():
            self._budget.survey({depth: trees.get(seat)[2] for depth, trees in by_depth.items()})
