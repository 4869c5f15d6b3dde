"""SGLang's /generate and /abort_request."""

from fastapi import APIRouter, Request, Response

from pdspec.api.frontend import Frontend
from pdspec.api.origin import Origin, origin_of
from pdspec.api.parsing import documented, parse
from pdspec.api.responses import JsonResponse, StreamResponse
from pdspec.api.sglang.bodies import AbortBody, GenerateBody
from pdspec.api.sglang.writer import GenerateWriter
from pdspec.core.errors import RequestError


def generate_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/generate", openapi_extra=documented(GenerateBody))
    async def generate(request: Request) -> Response:
        body = await parse(request, GenerateBody)
        writer = await start_generate(frontend, body, origin_of(request, body.user, body.rid))
        if body.stream:
            return StreamResponse(writer.live, writer.events())
        return JsonResponse(writer.live, writer.full_body)

    @router.post("/abort_request", openapi_extra=documented(AbortBody))
    async def abort_request(request: Request) -> Response:
        body = await parse(request, AbortBody)
        if not body.rid and not body.abort_all:
            raise RequestError("rid", "give a request's id, or abort_all")
        for live in frontend.live:
            live.abort(None if body.abort_all else body.rid)
        return Response()

    return router


async def start_generate(frontend: Frontend, body: GenerateBody, origin: Origin) -> GenerateWriter:
    specs = body.prompt_specs()
    prompt_ids = body.prompt_ids(len(specs), origin.request_id)
    live = await frontend.start(origin, body, body.num_choices, specs)
    return GenerateWriter(body, live, specs, prompt_ids)
