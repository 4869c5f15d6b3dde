"""The logprobs of a /generate response, as JSON text.

A 4k prompt's top 20 are 2 MB of it, so each token is encoded once, in pieces between which other streams go on.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from pdspec.api.encoding import TOKENS_AT_ONCE, encode
from pdspec.core.request import Logprob
from pdspec.text.tokenizer import Tokenizer

PART_BYTES = 32 << 10  # roughly


class LogprobLists:
    """The lists `{side}_token_logprobs` and `{side}_top_logprobs`. With a tokenizer, each entry has its text."""

    def __init__(self, side: str, tokenizer: Tokenizer | None) -> None:
        self._side = side
        self._tokenizer = tokenizer
        self._num_tokens = 0
        # Each list's text, without its brackets, in parts.
        self._own: list[str] = []
        self._top: list[str] = []

    async def catch_up(self, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> None:
        """Encodes the tokens beyond those of the last call. Any that are added while it runs wait for the next."""
        end = min(len(tokens), len(logprobs))
        while self._num_tokens < end:
            piece = slice(self._num_tokens, min(self._num_tokens + TOKENS_AT_ONCE, end))
            self._add(tokens[piece], logprobs[piece])
            self._num_tokens = piece.stop
            if self._num_tokens < end:
                await asyncio.sleep(0)

    def parts(self) -> list[str]:
        """Of both lists, as further members of a JSON object."""
        side = self._side
        return [f',"{side}_token_logprobs":[', *self._own, f'],"{side}_top_logprobs":[', *self._top, "]"]

    def forget(self) -> None:
        """From now on, the lists begin after the tokens that they have had."""
        self._own.clear()
        self._top.clear()

    def _add(self, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> None:
        own: list[list[Any]] = []
        top: list[list[list[Any]] | None] = []
        for token, logprob in zip(tokens, logprobs, strict=True):
            if logprob is None:
                own.append(self._entry(None, token))
                top.append(None)
            else:
                own.append(self._entry(logprob.logprob, token))
                top.append(list(map(self._entry, logprob.top_logprobs, logprob.top_tokens)))
        _append(self._own, own)
        _append(self._top, top)

    def _entry(self, logprob: float | None, token: int) -> list[Any]:
        if self._tokenizer:
            return [logprob, token, self._tokenizer.spelling(token)]
        return [logprob, token, None]


def _append(parts: list[str], items: list[Any]) -> None:
    text = encode(items)[1:-1]
    if not parts:
        parts.append(text)
    elif len(parts[-1]) < PART_BYTES:
        parts[-1] += f",{text}"
    else:
        parts.append(f",{text}")
