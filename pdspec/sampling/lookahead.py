"""Masks for draft tokens, from a matcher whose fuel and failures never touch the request's own."""

from collections.abc import Sequence

from pdspec.sampling.matcher import Allowance, Grammar, Matcher

Path = tuple[int, ...]  # draft tokens, from the root of a tree down to a node


class Lookahead:
    """It is compiled for the request's first draft, and again when it has grown old or failed."""

    def __init__(self, grammar: Grammar, allowance: Allowance) -> None:
        self._grammar = grammar
        self._allowance = allowance
        self._tokens: list[int] = []  # all that the request has generated
        self._masks: dict[Path, bytes | None] = {}  # since its last token
        self._root: Matcher | None = None
        self._consumed = 0  # how many of the tokens the root has
        self._masks_left = 0  # before the root is compiled afresh
        # The node visited last, from which a chain goes on with no copy.
        self._tip: tuple[Path, Matcher] | None = None
        self._resume_at = 0  # after a failure there are no drafts until this many tokens
        self._pause = 1  # in tokens; it doubles while failures go on

    def advance(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._masks.clear()
        self._tip = None

    def mask(self, path: Path) -> bytes | None:
        """What may follow `path`, which the grammar must allow. None if the request might fail there."""
        if path not in self._masks:
            self._masks[path] = self._compute(path)
        return self._masks[path]

    def _compute(self, path: Path) -> bytes | None:
        if len(self._tokens) < self._resume_at:
            return None
        is_new = self._root is None
        matcher = self._reach(path)
        mask = matcher.mask()
        self._masks_left -= 1
        if mask is None or (is_new and matcher.depends_on_masks()):
            self._resume_at = len(self._tokens) + self._pause
            self._pause *= 2
            self._retire()
            return None
        if self._masks_left < 2:  # the next node may need the root's too
            self._pause = 1
            self._retire()
        return mask

    def _reach(self, path: Path) -> Matcher:
        if self._tip and self._tip[0] == path[:-1]:
            matcher = self._tip[1]
            matcher.consume(path[-1])
        else:
            matcher = self._current_root().copy()
            for token in path:
                matcher.consume(token)
        self._tip = path, matcher
        return matcher

    def _current_root(self) -> Matcher:
        if self._root is None:
            self._root = self._grammar.compile(self._allowance.lookahead)
            self._consumed = 0
            self._masks_left = self._allowance.lookahead_masks
        elif self._consumed == len(self._tokens):
            return self._root
        for token in self._tokens[self._consumed :]:
            self._root.consume(token, seen=True)
        self._consumed = len(self._tokens)
        self._root.mask()  # copies inherit it, and within free text it is their mask too
        self._masks_left -= 1
        return self._root

    def _retire(self) -> None:
        self._root = None
        self._tip = None
