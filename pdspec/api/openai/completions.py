"""OpenAI's /v1/completions."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from pdspec.api.encoding import lazy_if_long
from pdspec.api.fields import SamplingFields, Text, Texts, TokenBatch, TokenIds, TopLogprobs
from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec, RequestOptions
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.openai.writer import Writer
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse
from pdspec.api.prompts import Prompt, split_prompts
from pdspec.api.threads import run_by_size
from pdspec.core.request import Logprob
from pdspec.text import offsets

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAiFields):
    prompt: Text | TokenIds | Texts | TokenBatch
    logprobs: TopLogprobs | None = None
    echo: bool = False

    unsupported: ClassVar = SamplingFields.unsupported | {
        "best_of": (1,),
        "suffix": (),
        "prompt_logprobs": (),
    }


def completion_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def complete(request: Request) -> Response:
        body = await parse(request, CompletionBody)
        prompts = split_prompts(body.prompt, "prompt")

        wants_prompt_logprobs = body.echo and body.logprobs is not None
        options = RequestOptions(
            _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            seed=body.seed,
            cache_salt=body.salt,
            top_logprobs=body.logprobs,
            echo_from=1 if wants_prompt_logprobs else 0,
        )
        specs = [PromptSpec(prompt, body, options) for prompt in prompts]
        origin = origin_of(request, body.user, body.rid)
        live = await frontend.start(origin, body, len(prompts) * body.n, specs)
        return CompletionWriter(body, live, prompts).respond()

    return router


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, live: LiveRequest, prompts: list[Prompt]) -> None:
        super().__init__(body, live)
        self._echo = body.echo
        self._wants_logprobs = body.logprobs is not None
        self._prompts = prompts
        self._offsets = [offsets.Offsets() for _ in live.detokenizers]
        self._spans: dict[str, list[tuple[int, int]]] = {}  # of the tokens of each text that is echoed

    async def _prepare(self) -> None:
        if not (self._echo and self._wants_logprobs):
            return
        for prompt in self._prompts:
            if isinstance(text := prompt.content, str):
                self._spans[text] = await run_by_size(len(text), self._tokenizer.offsets, text, True)

    def _delta(self, index: int) -> dict[str, Any] | None:
        detokenizer = self.live.detokenizers[index]
        finish = detokenizer.finish
        text = detokenizer.take_text()
        is_first = index not in self._tokens_sent
        if not (text or finish or is_first or self._wants_logprobs or self._body.return_token_ids):
            return None

        new = self._new_tokens(index)
        echoed = self._prompt_text(index) if self._echo and is_first else None
        choice = {
            "index": index,
            "text": (echoed or "") + text,
            "logprobs": self._describe_logprobs(index, new, echoed) if self._wants_logprobs else None,
            "finish_reason": finish.reason if finish else None,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = detokenizer.tokens[new]
            if is_first:
                choice["prompt_token_ids"] = detokenizer.request.tokens
        return choice

    def _given_prompt(self, index: int) -> str | list[int]:
        return self._prompts[index // self._body.n].content

    def _prompt_text(self, index: int) -> str:
        given = self._given_prompt(index)
        if isinstance(given, str):
            return given
        return b"".join(map(self._tokenizer.piece, given)).decode(errors="replace")

    def _prompt_offsets(self, index: int) -> Iterator[int]:
        given = self._given_prompt(index)
        if isinstance(given, str):
            return offsets.from_spans(self._spans[given])
        return map(offsets.Offsets().push, map(self._tokenizer.piece, given))

    def _describe_logprobs(self, index: int, new: slice, echoed: str | None) -> dict[str, Any]:
        detokenizer = self.live.detokenizers[index]
        tokens: list[int] = []
        logprobs: list[Logprob | None] = []
        prompt_offsets: Iterable[int] = ()
        if echoed is not None:
            logprobs += self.live.prompt_logprobs(index)
            tokens += detokenizer.request.tokens[: len(logprobs)]
            prompt_offsets = itertools.islice(self._prompt_offsets(index), len(tokens))
            self._offsets[index] = offsets.Offsets(len(echoed))
        logprobs += detokenizer.token_logprobs[new]
        generated = detokenizer.tokens[new]
        tokens += generated
        pieces = (self._tokenizer.piece(token) if detokenizer.shows(token) else b"" for token in generated)
        lists: dict[str, Iterable[Any]] = {
            "tokens": map(self._spelling, tokens),
            "token_logprobs": (logprob and logprob.logprob for logprob in logprobs),
            "top_logprobs": map(self._top_logprobs, tokens, logprobs),
            "text_offset": itertools.chain(prompt_offsets, map(self._offsets[index].push, pieces)),
        }
        return {name: lazy_if_long(items, len(tokens)) for name, items in lists.items()}

    def _top_logprobs(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        """By spelling, with the token's own among them. One that is spelt like another goes by its id."""
        if not logprob:
            return None
        own_spelling = self._spelling(token)
        top: dict[str, float] = {}
        for other, value in zip(logprob.top_tokens, logprob.top_logprobs, strict=True):
            spelling = self._spelling(other)
            if other != token and (spelling in top or spelling == own_spelling):
                spelling = f"token_id:{other}"
            top[spelling] = value
        top[own_spelling] = logprob.logprob
        return top

    def _spelling(self, token: int) -> str:
        """As OpenAI writes it, so that the parts of characters can be told apart."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
