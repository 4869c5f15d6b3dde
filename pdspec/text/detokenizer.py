"""The log of one choice's committed tokens, and all that derives from it.

Text, stops and usage advance one token at a time, so they cannot depend on how the tokens were grouped into steps.
"""

import codecs
from dataclasses import dataclass

from pdspec.core.messages import Tokens
from pdspec.core.request import Logprob, Request
from pdspec.text.stops import StopMatcher
from pdspec.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TextOptions:
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    opens_text: bool = False  # a chat response begins a text, where a completion continues one
    # Special tokens that are kept all the same, for a parser to find.
    markers: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Finish:
    reason: str  # stop, length or abort
    matched: int | str | None = None


class Detokenizer:
    def __init__(self, request: Request, options: TextOptions, tokenizer: Tokenizer) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.token_logprobs: list[Logprob] = []  # one for each token, if the request wants them
        self.prompt_logprobs: tuple[Logprob, ...] = ()
        self.step_lengths: list[int] = []
        self.finish: Finish | None = None
        self.cached_tokens = 0
        self.num_draft_tokens = 0
        self._pieces: list[str] = []
        self._pieces_taken = 0
        self._options = options
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher = StopMatcher(options.stops, options.keep_stop)
        self._opening = options.opens_text

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def num_verify_steps(self) -> int:
        """The target's steps after the one that gave the first token."""
        return max(len(self.step_lengths) - 1, 0)

    @property
    def acceptance_length(self) -> float:
        steps = self.num_verify_steps
        return len(self.tokens) / steps if steps else 0.0

    @property
    def acceptance_rate(self) -> float:
        """The share of verified draft tokens that were accepted."""
        if not self.num_draft_tokens:
            return 0.0
        # Each step ends with one token that was not drafted.
        num_accepted = max(len(self.tokens) - len(self.step_lengths), 0)
        return num_accepted / self.num_draft_tokens

    def take_text(self) -> str:
        """The text since the last call."""
        new_pieces = self._pieces[self._pieces_taken :]
        self._pieces_taken = len(self._pieces)
        return "".join(new_pieces)

    def commit(self, step: Tokens) -> None:
        if self.finish:
            return
        if not self.step_lengths:
            self.cached_tokens = step.cached_tokens
            self.prompt_logprobs = step.echoed
        self.num_draft_tokens += step.num_draft_tokens
        before = len(self.tokens)
        for token in step.tokens:
            self._push(token)
            if self.finish:
                break
        num_kept = len(self.tokens) - before
        self.step_lengths.append(num_kept)
        self.token_logprobs += step.token_logprobs[:num_kept]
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
        special = token in self._tokenizer.special_ids and token not in options.markers
        skipped = special and options.skip_special_tokens
        if not skipped and (options.keep_stop or not stopping):
            piece = self._tokenizer.piece(token, self._opening)
            self._show(self._utf8.decode(piece))
            self._opening = False
        if stopping:
            self.end(Finish("stop", token))

    def _show(self, text: str) -> None:
        if text and not self.finish:
            shown, stop = self._matcher.push(text)
            self._pieces.append(shown)
            if stop is not None:
                self.finish = Finish("stop", stop)
