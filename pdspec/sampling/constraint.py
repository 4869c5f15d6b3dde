"""Which tokens may come next, at every node of a tree: by a request's grammar and its min_new_tokens."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.request import Request
from pdspec.core.step import Tree
from pdspec.core.worker import TextAssets
from pdspec.sampling.committed import Committed
from pdspec.sampling.lookahead import Lookahead, Path
from pdspec.sampling.matcher import Allowance, Grammar, mask_bytes

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_FORCED_ACCEPT_PROB = 0.999
_ALLOWANCE = Allowance()
_STACK_BYTES = 8 << 20  # compiling recurses, and a grammar that the balancer passes may need this


class Constraint:
    """All its state follows from the request's tokens, so a request that moves replays them.

    Any call may be slow, but none holds the GIL for long or shares a lock with another request.
    Make one call at a time.
    """

    def __init__(self, request: Request, vocab_size: int, grammar: Grammar, allowance: Allowance) -> None:
        self._sampling = request.sampling
        self._allow_all = b"\xff" * mask_bytes(vocab_size)
        self._committed = Committed(grammar, allowance)
        if self._committed.mask is None:
            raise RequestError("grammar", self._committed.error)
        self._lookahead = Lookahead(grammar, allowance)
        self.advance(request.tokens[request.prompt_len :])

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._committed.advance(token)
        if tokens:  # or else the drafts' masks still hold
            self._lookahead.advance(tokens)

    def forced(self, most: int) -> Tree:
        """The tokens that the grammar leaves no choice about, as a chain of sure draft tokens."""
        path: Path = ()
        mask = self._mask(path)
        while mask and len(path) < most:
            token = _only_token(mask)
            if token is None or token in self._sampling.stop_token_ids:
                break
            mask = self._mask((*path, token))
            if mask:
                path = (*path, token)
        return Tree(list(path), range(len(path)), [_FORCED_ACCEPT_PROB] * len(path))

    def prune(self, tree: Tree) -> Tree:
        """Without the nodes that the grammar forbids or `masks` would leave out, and their subtrees."""
        reached = self._walk(tree, len(tree.tokens))
        kept = [node for node in sorted(reached) if node and reached[node]]
        renumbered = {node: number for number, node in enumerate([0, *kept])}
        return Tree(
            [tree.tokens[node - 1] for node in kept],
            [renumbered[tree.parents[node - 1]] for node in kept],
            [tree.accept_probs[node - 1] for node in kept],
        )

    def masks(self, tree: Tree, num_draft_tokens: int) -> bytes:
        """For the root and the tree's first `num_draft_tokens`, up to a node where the request might fail.

        If it really does, the error is raised when that node is the root, as in plain decoding.
        """
        if self._committed.mask is None:
            raise GenerationError(f"the grammar failed: {self._committed.error}")
        if not num_draft_tokens:
            return self._mask(()) or b""
        reached = self._walk(tree, num_draft_tokens)
        masks = []
        for node in range(1 + num_draft_tokens):
            mask = reached.get(node, self._allow_all)  # an unreached node is never accepted
            if mask is None:
                break
            masks.append(mask)
        return b"".join(masks)

    def _walk(self, tree: Tree, num_draft_tokens: int) -> dict[int, bytes | None]:
        """The mask of each node that its parent's mask allows. A stop token is never worth drafting."""
        children: list[list[int]] = [[] for _ in range(1 + num_draft_tokens)]
        for index in reversed(range(num_draft_tokens)):
            children[tree.parents[index]].append(index + 1)
        reached = {}
        # Depth first, as the lookahead copies its matcher for each jump to another branch.
        stack: list[tuple[int, Path]] = [(0, ())]
        while stack:
            node, path = stack.pop()
            mask = self._mask(path)
            reached[node] = mask
            if mask is None:
                continue
            for child in children[node]:
                token = tree.tokens[child - 1]
                if _allows(mask, token) and token not in self._sampling.stop_token_ids:
                    stack.append((child, (*path, token)))
        return reached

    def _mask(self, path: Path) -> bytes | None:
        mask = self._lookahead.mask(path) if path else self._committed.mask
        if mask is None:
            return None
        mask = mask[: len(self._allow_all)]
        if len(self._committed.tokens) + len(path) < self._sampling.min_new_tokens:
            return self._without_stops(mask)
        return mask

    def _without_stops(self, mask: bytes) -> bytes:
        """Unless the grammar allows nothing else."""
        rest = bytearray(mask)
        for token in self._sampling.stop_token_ids:
            rest[token // 8] &= ~(1 << token % 8)
        if rest.count(0) == len(rest):
            return mask
        return bytes(rest)


def _allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return 0 <= byte < len(mask) and bool(mask[byte] >> bit & 1)


def _only_token(mask: bytes) -> int | None:
    words = np.frombuffer(mask, "<u4")
    if np.count_nonzero(words) != 1:
        return None
    index = int(words.argmax())
    word = int(words[index])
    if word.bit_count() != 1:
        return None
    return 32 * index + word.bit_length() - 1


class Grammars:
    """Compiles grammars for one model. Nothing compiled is kept, since llguidance cannot copy a lexer."""

    def __init__(self, text: TextAssets, vocab_size: int, allowance: Allowance = _ALLOWANCE) -> None:
        self._vocab_size = vocab_size
        self._allowance = allowance
        self._tokenizer: LLTokenizer | None = None
        self._problem = ""
        threading.stack_size(_STACK_BYTES)  # the default is only 2 MiB under `ulimit -s unlimited`
        # Reading a tokenizer holds the GIL for up to a second, so it is done before any request runs.
        try:
            import llguidance

            eos_token_ids = list(text.eos_token_ids) or None
            self._tokenizer = llguidance.LLTokenizer(text.tokenizer_json, vocab_size, eos_token_ids)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # such as a Rust panic. The model is served without grammars
            self._problem = f"cannot be used with this model: {error!s:.200}"

    def constrain(self, request: Request) -> Constraint:
        """Compiles the grammar and replays the generated tokens. It may take seconds, and is thread-safe."""
        if self._tokenizer is None:
            raise RequestError("grammar", self._problem)
        grammar = Grammar(self._tokenizer, request.sampling.grammar)
        return Constraint(request, self._vocab_size, grammar, self._allowance)
