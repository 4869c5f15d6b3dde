"""Which tokens may come next, at every node of a tree: by a request's grammar, and by its min_new_tokens."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.plan import Tree
from pdspec.core.request import Request
from pdspec.core.worker import TextAssets

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_FORCED_CHANCE = 0.999


class Constraint:
    """All its state follows from the request's tokens, so a request that moves rebuilds it by replaying them."""

    def __init__(self, request: Request, vocab_size: int, matcher: "LLMatcher | None" = None) -> None:
        self._sampling = request.sampling
        self._matcher = matcher
        self._bytes = -(-vocab_size // 32) * 4
        self._generated = 0
        self.advance(request.tokens[request.prompt_len :])

    @property
    def active(self) -> bool:
        return bool(self._matcher) or self._generated < self._sampling.min_new_tokens

    def advance(self, tokens: Sequence[int]) -> None:
        self._generated += len(tokens)
        if self._matcher and tokens:
            self._matcher.consume_tokens(list(tokens))

    def forced(self, most: int) -> Tree:
        """The tokens that the grammar leaves no choice about, as a chain of sure guesses."""
        tokens = self._matcher.compute_ff_tokens()[:most] if self._matcher else []
        return Tree(tokens, range(len(tokens)), [_FORCED_CHANCE] * len(tokens))

    def prune(self, tree: Tree) -> Tree:
        """Without the guesses that the grammar forbids, and all that hangs from them."""
        kept = sorted(node for node, _ in self._walk(tree, len(tree.tokens)))
        renumbered = {node: new for new, node in enumerate(kept)}
        guesses = [node - 1 for node in kept[1:]]
        return Tree(
            [tree.tokens[i] for i in guesses],
            [renumbered[tree.parents[i]] for i in guesses],
            [tree.chances[i] for i in guesses],
        )

    def masks(self, tree: Tree, guesses: int) -> bytes:
        """For the root and the first `guesses` of the tree. A node that the walk does not reach is never used."""
        anything = b"\xff" * self._bytes
        masks = [anything] * (1 + guesses)
        for node, depth in self._walk(tree, guesses):
            masks[node] = self._matcher.compute_bitmask()[: self._bytes] if self._matcher else anything
            if self._generated + depth < self._sampling.min_new_tokens:
                masks[node] = self._without_stops(masks[node])
        if self._matcher and self._matcher.is_error():
            raise GenerationError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return b"".join(masks)

    def _without_stops(self, mask: bytes) -> bytes:
        """Unless the grammar allows nothing else."""
        rest = bytearray(mask)
        for token in self._sampling.stop_token_ids:
            rest[token // 8] &= ~(1 << token % 8)
        return bytes(rest) if rest.count(0) < len(rest) else mask

    def _walk(self, tree: Tree, guesses: int, node: int = 0, depth: int = 0) -> Iterator[tuple[int, int]]:
        """Each allowed node and its depth, while the matcher stands at it. A stop is never worth guessing."""
        yield node, depth
        for index in range(node, guesses):
            token = tree.tokens[index]
            if tree.parents[index] != node or token in self._sampling.stop_token_ids:
                continue
            if not self._matcher or self._matcher.try_consume_tokens([token]):
                yield from self._walk(tree, guesses, index + 1, depth + 1)
                if self._matcher:
                    self._matcher.rollback(1)


class Grammars:
    """Compiles grammars for one model. That can take a second, without the GIL, so call it on a thread of its own."""

    def __init__(self, text: TextAssets, vocab_size: int) -> None:
        self._text, self._vocab_size = text, vocab_size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(maxsize=32)(self._compile)

    def constrain(self, request: Request) -> Constraint:
        with self._lock:
            tokenizer = self._tokenizer
        return Constraint(request, self._vocab_size, self._compiled(tokenizer, request.sampling.grammar).deep_copy())

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(self._text.tokenizer_json, self._vocab_size, list(self._text.eos_token_ids) or None)

    def _compile(self, tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask builds much of the lexer
        if matcher.is_error():
            raise RequestError("grammar", matcher.get_error().splitlines()[0])
        return matcher
