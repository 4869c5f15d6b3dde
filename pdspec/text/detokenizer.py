"""The log of one answer's committed tokens, and all that derives from it.

Text, stops and usage advance one token at a time, so they cannot depend on how the tokens were grouped into steps.
"""

import codecs
from dataclasses import dataclass

from pdspec.core.messages import Tokens
from pdspec.core.request import Request, Score
from pdspec.text.stops import StopMatcher
from pdspec.text.tokenizer import Codec


@dataclass(frozen=True, slots=True)
class TextOptions:
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    opens_text: bool = False  # a chat reply begins a text, where a completion continues one
    markers: frozenset[int] = frozenset()  # special tokens that are kept all the same, for a parser to find


@dataclass(frozen=True, slots=True)
class Finish:
    reason: str  # stop, length or abort
    matched: int | str | None = None


class Transcript:
    def __init__(self, request: Request, options: TextOptions, codec: Codec) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.scores: list[Score] = []  # one for each token, if logprobs were asked for
        self.echoed: tuple[Score, ...] = ()
        self.step_lengths: list[int] = []
        self.finish: Finish | None = None
        self.cached_tokens = 0
        self.guesses = 0
        self._pieces: list[str] = []
        self._taken = 0
        self._options = options
        self._codec = codec
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher = StopMatcher(options.stops, options.keep_stop)
        self._opening = options.opens_text

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def steps(self) -> int:
        """Of the target, after the one that gave the first token."""
        return max(len(self.step_lengths) - 1, 0)

    @property
    def accepted(self) -> int:
        """How many of the tokens were guesses. Each step ends with one that was not."""
        return max(len(self.tokens) - len(self.step_lengths), 0)

    def take_text(self) -> str:
        """The text since the last call."""
        new, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(new)

    def commit(self, step: Tokens) -> None:
        if self.finish:
            return
        if not self.step_lengths:
            self.cached_tokens, self.echoed = step.cached_tokens, step.echoed
        self.guesses += step.guesses
        before = len(self.tokens)
        for token in step.tokens:
            self._push(token)
            if self.finish:
                break
        self.step_lengths.append(len(self.tokens) - before)
        self.scores += step.scores[: self.step_lengths[-1]]
        if step.finished and not self.finish:
            self.end(Finish("length"))

    def end(self, finish: Finish) -> None:
        self._show(self._utf8.decode(b"", final=True))
        if not self.finish:
            self._pieces.append(self._matcher.held)
            self.finish = finish

    def _push(self, token: int) -> None:
        options = self._options
        self.tokens.append(token)
        stopping = token in self.request.sampling.stop_token_ids
        skipped = options.skip_special_tokens and token in self._codec.special_ids and token not in options.markers
        if not skipped and (options.keep_stop or not stopping):
            self._show(self._utf8.decode(self._codec.piece(token, self._opening)))
            self._opening = False
        if stopping:
            self.end(Finish("stop", token))

    def _show(self, text: str) -> None:
        if text and not self.finish:
            shown, stop = self._matcher.push(text)
            self._pieces.append(shown)
            self.finish = None if stop is None else Finish("stop", stop)
