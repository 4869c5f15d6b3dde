"""/tokenize and /detokenize. Their bodies and responses have the fields of both SGLang and vLLM."""

import json
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pdspec.api.conversation import MAX_TURNS, chat_prompt
from pdspec.api.fields import Body, Name, Text, Texts, TokenBatch, TokenIds
from pdspec.api.frontend import Frontend
from pdspec.api.openai.chat_body import ChatBody, Message
from pdspec.api.parsing import documented, parse
from pdspec.api.prompts import COUNTED_CONTEXTS, is_batch, split_prompts
from pdspec.api.threads import run_for_body
from pdspec.core.errors import RequestError
from pdspec.text.tokenizer import Tokenizer

# These routes pass no queue, so one request's work is bounded. A longer context raises the bound.
_MAX_BATCH_TOKENS = 1 << 18


class TokenizeBody(ChatBody):
    """With `messages`, the tokens are those of the same body as a chat."""

    messages: Annotated[list[Message], Field(max_length=MAX_TURNS, fail_fast=True)] = Field(default_factory=list)
    prompt: Text | Texts | None = None
    add_special_tokens: bool | None = None  # by default only to a prompt, as a chat template writes its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: Name | None = None
    tokens: TokenIds | TokenBatch
    skip_special_tokens: bool | None = None


def tokenize_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", openapi_extra=documented(TokenizeBody))
    @router.post("/v1/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = await parse(request, TokenizeBody)
        if bool(body.messages) == (body.prompt is not None):
            raise RequestError("prompt", "give either prompt or messages")
        model = await frontend.choose_model(body.model)
        if body.prompt is None:
            prompts = [await run_for_body(chat_prompt, body, model)]
        else:
            prompts = split_prompts(body.prompt, "prompt") if body.prompt != [] else []
        batch: list[list[int]] = []
        for prompt in prompts:
            if body.add_special_tokens is not None:
                prompt = replace(prompt, chat=not body.add_special_tokens)
            batch.append(await model.tokens_to_count(prompt, body.salt))
            _check_total(batch, prompt.field, model.max_len)
        content = await run_for_body(_tokens_json, body, batch, model.tokenizer, model.max_len)
        return Response(content, media_type="application/json")

    @router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    @router.post("/v1/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await parse(request, DetokenizeBody)
        model = await frontend.choose_model(body.model)
        vocab_size = frontend.dispatcher.choose_group(model.name).decode[0].info.vocab_size
        content = await run_for_body(_text_json, body, model.tokenizer, model.max_len, vocab_size)
        return Response(content, media_type="application/json")

    return router


def _tokens_json(body: TokenizeBody, batch: list[list[int]], tokenizer: Tokenizer, max_len: int) -> str:
    fields: dict[str, Any] = {"tokens": batch, "count": list(map(len, batch))}
    if body.return_token_strs:
        fields["token_strs"] = [list(map(tokenizer.vocabulary_entry, ids)) for ids in batch]
    return _to_json(fields, isinstance(body.prompt, list), max_model_len=max_len)


def _text_json(body: DetokenizeBody, tokenizer: Tokenizer, max_len: int, vocab_size: int) -> str:
    batch: list[Any] = [prompt.content for prompt in split_prompts(body.tokens, "tokens")]
    _check_total(batch, "tokens", max_len)
    largest = max(max(ids, default=0) for ids in batch)
    if largest >= vocab_size:
        raise RequestError("tokens", f"has the token id {largest}, but the vocabulary has {vocab_size}")
    # Unless told, SGLang's `text` leaves out special tokens, and vLLM's `prompt` keeps them.
    skips = {"text": body.skip_special_tokens is not False, "prompt": body.skip_special_tokens is True}
    fields = {name: [tokenizer.decode(ids, skip) for ids in batch] for name, skip in skips.items()}
    return _to_json(fields, is_batch(body.tokens))


def _check_total(batch: list[list[int]], field: str, max_len: int) -> None:
    limit = max(COUNTED_CONTEXTS * max_len, _MAX_BATCH_TOKENS)
    if sum(map(len, batch)) > limit:
        raise RequestError(field, f"has over {limit} tokens in all, which is the limit")


def _to_json(fields: dict[str, Any], as_batch: bool, **others: Any) -> str:
    """Each of `fields` has an entry for each prompt."""
    if not as_batch:
        fields = {name: entries[0] for name, entries in fields.items()}
    return json.dumps(fields | others, separators=(",", ":"))
