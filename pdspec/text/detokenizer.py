"""The log of one choice's committed tokens, and all that derives from it.

Parts, stops and usage advance one token at a time, so they cannot depend on how the tokens were grouped into steps.
"""

import codecs
import itertools
from dataclasses import dataclass, field

from pdspec.core.messages import Tokens
from pdspec.core.request import Logprob, Request
from pdspec.text.parser import ParserOptions, ResponseParser
from pdspec.text.parts import Part, PartKind
from pdspec.text.stops import Stops
from pdspec.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TextOptions:
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    opens_text: bool = False  # a chat response begins a text, where a completion continues one
    parser: ParserOptions = field(default_factory=ParserOptions)  # by default, all the text is content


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
        self.num_reasoning_tokens = 0
        self._pieces: list[str] = []
        self._kinds: list[PartKind] = []  # of each piece
        self._pieces_taken = 0
        self._options = options
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Stops(options.stops, options.keep_stop)
        markers = options.parser.markers
        self._parser = ResponseParser(options.parser) if markers else None
        # These stay in the text even if they are special tokens, for the parser to find.
        self._markers = {tokenizer.added_tokens.get(marker) for marker in markers}
        self._opening = options.opens_text
        self._call_indices = itertools.count(options.parser.first_call_index)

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

    def take_parts(self) -> list[Part]:
        """As `take_text`, for a chat response."""
        start = self._pieces_taken
        self._pieces_taken = len(self._pieces)
        return list(map(Part, self._kinds[start:], self._pieces[start:]))

    def new_call_id(self, name: str) -> str:
        assert self._options.parser.tool_format
        return self._options.parser.tool_format.new_call_id(name, next(self._call_indices))

    def shows(self, token: int) -> bool:
        """Whether a generated token is part of the text."""
        options = self._options
        if token in self.request.sampling.stop_token_ids and not options.keep_stop:
            return False
        is_special = token in self._tokenizer.special_ids and token not in self._markers
        return not (is_special and options.skip_special_tokens)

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
        if not self.finish:
            self._read(self._utf8.decode(b"", final=True), last=True)
        if not self.finish:
            self._add(PartKind.CONTENT, self._stops.flush())
            self.finish = finish

    def _push(self, token: int) -> None:
        self.tokens.append(token)
        stopping = token in self.request.sampling.stop_token_ids
        was_thinking = self._parser and self._parser.thinking
        if self.shows(token):
            piece = self._tokenizer.piece(token, self._opening)
            self._opening = False
            self._read(self._utf8.decode(piece))
        elif self._options.stops and not stopping and not was_thinking:
            self._add_content(self._tokenizer.spelling(token), skipped=True)
        if self._parser and (was_thinking or self._parser.thinking):
            self.num_reasoning_tokens += 1
        if stopping:
            self.end(Finish("stop", token))

    def _read(self, text: str, last: bool = False) -> None:
        """Stops apply to the content, and not to a thought or a call."""
        if not self._parser:
            self._add_content(text)
            return
        for kind, part in self._parser.push(text, last):
            if self.finish:
                return
            if kind is PartKind.CONTENT:
                self._add_content(part)
                continue
            if kind is PartKind.CALL:
                self._add(PartKind.CONTENT, self._stops.flush())
            self._add(kind, part)

    def _add_content(self, text: str, skipped: bool = False) -> None:
        shown, stop = self._stops.push(text, skipped)
        self._add(PartKind.CONTENT, shown)
        if stop is not None:
            self.finish = Finish("stop", stop)

    def _add(self, kind: PartKind, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._kinds.append(kind)
