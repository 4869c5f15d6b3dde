"""The route of the Responses API."""

from fastapi import APIRouter, Request, Response

from pdspec.api.conversation import start_conversation
from pdspec.api.frontend import Frontend
from pdspec.api.openai.responses.body import ResponsesBody
from pdspec.api.openai.responses.writer import ResponsesWriter
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse


def responses_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses", openapi_extra=documented(ResponsesBody))
    async def respond(request: Request) -> Response:
        body = await parse(request, ResponsesBody)
        live = await start_conversation(frontend, body, origin_of(request, body.user, body.rid))
        return ResponsesWriter(body, live).respond()

    return router
