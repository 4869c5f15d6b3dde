"""OpenAI's /v1/completions."""

from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import SamplingFields, Text, Texts, TokenBatch, TokenIds, TopLogprobs
from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec, RequestOptions
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.openai.writer import Writer
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse
from pdspec.api.prompts import Prompt, split_prompts
from pdspec.core.request import Logprob
from pdspec.text import offsets
from pdspec.text.tokenizer import Tokenizer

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

        async def prepare(tokenizer: Tokenizer) -> tuple[list[PromptSpec], None]:
            return [PromptSpec(prompt, body, options) for prompt in prompts], None

        origin = origin_of(request, body.user, body.rid)
        live, _ = await frontend.start(origin, body, len(prompts) * body.n, prepare)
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
            return offsets.from_spans(self._tokenizer.offsets(given, add_special_tokens=True))
        return map(offsets.Offsets().push, map(self._tokenizer.piece, given))

    def _describe_logprobs(self, index: int, new: slice, echoed: str | None) -> dict[str, Any]:
        detokenizer = self.live.detokenizers[index]
        entries: list[tuple[int, Logprob | None, int]] = []
        if echoed is not None:
            prompt_logprobs = self.live.prompt_logprobs(index)
            entries += zip(detokenizer.request.tokens, prompt_logprobs, self._prompt_offsets(index), strict=False)
            self._offsets[index] = offsets.Offsets(len(echoed))
        for token, own in zip(detokenizer.tokens[new], detokenizer.token_logprobs[new], strict=False):
            piece = self._tokenizer.piece(token) if detokenizer.shows(token) else b""
            entries.append((token, own, self._offsets[index].push(piece)))
        return {
            "tokens": [self._spelling(token) for token, _, _ in entries],
            "token_logprobs": [logprob and logprob.logprob for _, logprob, _ in entries],
            "top_logprobs": [logprob and self._top_logprobs(token, logprob) for token, logprob, _ in entries],
            "text_offset": [offset for _, _, offset in entries],
        }

    def _top_logprobs(self, token: int, logprob: Logprob) -> dict[str, float]:
        """By spelling, with the token's own among them. One that is spelt like another goes by its id."""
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
