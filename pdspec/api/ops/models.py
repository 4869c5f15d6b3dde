"""The routes that say which models are served."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from pdspec.api.errors import Failure, error_body
from pdspec.api.ops.reports import own_worker
from pdspec.balancer.registry import Registry
from pdspec.core.worker import WorkerInfo


def model_routes(registry: Registry, is_balancer: bool) -> APIRouter:
    router = APIRouter()

    def served() -> dict[str, WorkerInfo]:
        """At least one, by name."""
        if not is_balancer:
            info = own_worker(registry).info
            return {info.model_name: info}
        if not registry.models():
            registry.groups()  # its error says what is missing
        return registry.models()

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        cards = list(map(_card, served().values()))
        return {
            "object": "list",
            "data": cards,
            "has_more": False,
            "first_id": cards[0]["id"],
            "last_id": cards[-1]["id"],
        }

    @router.get("/v1/models/{id:path}")
    async def model(id: str) -> Response:
        if info := served().get(id):
            return JSONResponse(_card(info))
        return _not_found(id)

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info(model: str | None = None) -> Response:
        """Without a `model`, it describes the first that /v1/models lists."""
        by_name = served()
        name = model or next(iter(by_name))
        if name not in by_name:
            return _not_found(name)
        info = by_name[name]
        paths = {"model_path": info.model_path, "tokenizer_path": info.tokenizer_path}
        return JSONResponse(paths | {"is_generation": True, "has_image_understanding": info.takes_images})

    return router


def _card(info: WorkerInfo) -> dict[str, Any]:
    """OpenAI's and Anthropic's clients ask at the same path, so it has the fields of both."""
    return {
        "id": info.model_name,
        "object": "model",
        "created": 0,
        "owned_by": "pdspec",
        "max_model_len": info.context_length,
        "type": "model",
        "display_name": info.model_name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": info.context_length,
    }


def _not_found(name: str) -> Response:
    message = f"model: {name!r} is not served here; /v1/models lists those that are"
    failure = Failure(404, message, "model", "model_not_found")
    return JSONResponse(error_body(failure), failure.status)
