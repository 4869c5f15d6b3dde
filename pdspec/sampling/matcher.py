"""llguidance's matcher, made safe to call beside other requests. docs/grammars.md has the reasons."""

import copy
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Consuming a token holds the GIL, and repeats part of the work of the masks before and after it.
# Once a mask has taken this long, tokens are consumed on an executor, which releases the GIL but
# costs far more than an ordinary token does.
_SLOW_MASK_SECONDS = 0.005
_LARGE_GRAMMAR_CHARS = 16 << 10
_TOO_LARGE = "is too large: it has over 65,000 rules"  # llguidance only asserts this

_thread = threading.local()


def mask_bytes(vocab_size: int) -> int:
    """A mask has a bit for each token, in 32-bit words."""
    return -(-vocab_size // 32) * 4


@dataclass(frozen=True, slots=True)
class Limits:
    """What llguidance may spend, mostly as it has it by default. Fuel is spent on extending the lexer's tables."""

    initial_fuel: int = 1_000_000  # for compiling, and for the tokens that are consumed before any mask
    mask_fuel: int = 200_000  # for one mask, and the tokens that are consumed before the next
    mask_items: int = 50_000  # Earley items
    row_items: int = 10_000  # of them at one place in the text; text/schemas/width.py keeps a schema within this
    lexer_states: int = 250_000  # in all


@dataclass(frozen=True, slots=True)
class Allowance:
    """The limits of a request's three kinds of matcher.

    A request fails only where a new matcher with the `retry` limits does. A lookahead matcher
    spends no more in its life than that one may on one mask. So a node that it reaches is one at
    which the request cannot fail.
    """

    committed: Limits = Limits()
    lookahead_fuel: int = 20_000  # for one mask
    lookahead_masks: int = 256  # in its life
    retry_masks: int = 16  # in its life, which bounds the memory that its larger limits can take

    @property
    def lookahead(self) -> Limits:
        # Counts of items and states vary a little with what a lexer has cached, so both leave a margin.
        # Few items also keep drafts away from an ambiguous grammar, where each would cost a slow mask.
        return replace(
            self.committed,
            mask_fuel=self.lookahead_fuel,
            mask_items=self.committed.mask_items // 10,
            row_items=self.committed.row_items // 5,  # each branch of a tree copies all rows, holding the GIL
            lexer_states=self.committed.lexer_states // 2,
        )

    @property
    def retry(self) -> Limits:
        fuel = self.committed.initial_fuel + self.lookahead_masks * self.lookahead_fuel
        return replace(self.committed, initial_fuel=fuel, mask_fuel=fuel)


class Grammar:
    """One request's grammar, from which its matchers are compiled."""

    def __init__(self, tokenizer: "LLTokenizer", source: str) -> None:
        self.slow = False  # whether any mask has been slow. It picks a thread, and never changes a result.
        # A large or parametric grammar can make one token slow, with no slow mask before it.
        self.large = len(source) > _LARGE_GRAMMAR_CHARS or "::" in source
        self._tokenizer = tokenizer
        self._source = source

    def compile(self, limits: Limits, tokens: Sequence[int] = ()) -> "Matcher":
        """A matcher with its own lexer, after `tokens`, whose masks another matcher has computed."""
        from llguidance import LLMatcher, LLParserLimits

        allowed = LLParserLimits(
            initial_lexer_fuel=limits.initial_fuel,
            step_lexer_fuel=limits.mask_fuel,
            step_max_items=limits.mask_items,
            max_items_in_row=limits.row_items,
            max_lexer_states=limits.lexer_states,
            verbose_errors=False,
        )
        matcher = Matcher(self, LLMatcher(self._tokenizer, self._source, log_level=0, limits=allowed))
        for token in tokens:
            matcher.consume(token, seen=True)
        return matcher


class Matcher:
    """A position in a grammar. A copy shares the lexer: its tables, fuel, lock and failure.

    Nothing is rolled back, since llguidance would reuse the mask of the branch that it had left.
    """

    def __init__(self, grammar: Grammar, inner: "LLMatcher") -> None:
        self.error = ""  # why `mask` gave None
        self._grammar = grammar
        self._inner = inner
        # A copy from before the first token, and that token.
        self._first: tuple[LLMatcher, int] | None = None

    def copy(self) -> "Matcher":
        twin = copy.copy(self)
        twin._inner = self._inner.deep_copy()
        return twin

    def consume(self, token: int, seen: bool = False) -> None:
        """A failure shows at the next mask. If `seen`, the masks on both sides have been timed."""
        token %= 1 << 32  # llguidance refuses an id that is too large, but raises for a negative one
        if self._first is None:
            self._first = self._inner.deep_copy(), token
        self._consume(self._inner, token, seen)

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, or None once the matcher has failed."""
        began = time.thread_time()
        mask = self._inner.compute_bitmask()
        if time.thread_time() - began > _SLOW_MASK_SECONDS:
            self._grammar.slow = True
        error = self._inner.get_error()
        if not error and self._first:
            # A lexer that runs dry while it looks for forced tokens gives a wrong mask and no error.
            # The next token would report it, and so does the first, for which the lexer needs no fuel.
            error = self._after_first_token().get_error()
        if error and not self.error:
            self.error = _TOO_LARGE if "grammar.symbols.len()" in error else error.splitlines()[0]
        return None if self.error else mask

    def depends_on_masks(self) -> bool:
        """Whether computing a mask can change later ones, as with Lark's `max_tokens=` and `stop=`.

        Those are the grammars that llguidance refuses to roll back. A token must have been consumed.
        """
        return not self._after_first_token().rollback(1)

    def _after_first_token(self) -> "LLMatcher":
        assert self._first
        start, token = self._first
        probe = start.deep_copy()
        self._consume(probe, token, seen=True)
        return probe

    def _consume(self, inner: "LLMatcher", token: int, seen: bool) -> None:
        if self._grammar.slow or (self._grammar.large and not seen):
            executor, filler = _executor()
            executor.consume_token_par([(inner, token), (filler, 0)])
        else:
            inner.consume_token(token)


def _executor() -> "tuple[LLExecutor, LLMatcher]":
    """This thread's own, and a failed matcher to pass along, as only two or more release the GIL."""
    if not hasattr(_thread, "executor"):
        from llguidance import LLExecutor, LLMatcher, LLTokenizer

        _thread.executor = LLExecutor(1)
        _thread.filler = LLMatcher(LLTokenizer("byte", slices=[]), "", log_level=0)
    return _thread.executor, _thread.filler
