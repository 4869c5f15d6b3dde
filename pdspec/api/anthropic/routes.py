"""The routes of the Messages API."""

from fastapi import APIRouter, Request, Response

from pdspec.api.anthropic.body import MessagesBody
from pdspec.api.anthropic.writer import MessageWriter
from pdspec.api.conversation import count_tokens, start_conversation
from pdspec.api.frontend import Frontend
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse

PREFIX = "/v1/messages"


def messages_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post(PREFIX, openapi_extra=documented(MessagesBody))
    async def create(request: Request) -> Response:
        body = await parse(request, MessagesBody)
        origin = origin_of(request, body.metadata.user_id or body.user, body.rid)
        return MessageWriter(body, await start_conversation(frontend, body, origin)).respond()

    @router.post(f"{PREFIX}/count_tokens", openapi_extra=documented(MessagesBody))
    async def count(request: Request) -> dict[str, int]:
        body = await parse(request, MessagesBody)
        return {"input_tokens": await count_tokens(frontend, body)}

    return router
