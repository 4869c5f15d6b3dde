"""The routes with which an operator changes a running cluster. They need the cluster token."""

import asyncio
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import Body, Name, documented, parse
from pdspec.api.live_request import Frontend
from pdspec.api.ops.operations import all_stats
from pdspec.balancer.registry import Member, check_url
from pdspec.core.errors import RequestError, UnavailableError
from pdspec.core.worker import CORDONED, SERVING, Change

PREFIX = "/admin"


class WorkerBody(Body):
    url: Name


class ChangeBody(Body):
    url: Name | None = None
    cordon: bool | None = None
    speculation: bool | None = None
    role: Literal["prefill", "decode"] | None = None

    def change(self) -> Change:
        state = "" if self.cordon is None else CORDONED if self.cordon else SERVING
        return Change(state, "" if self.speculation is None else "on" if self.speculation else "off", self.role or "")


def admin_routes(frontend: Frontend, is_balancer: bool) -> APIRouter:
    router, registry = APIRouter(prefix=PREFIX), frontend.dispatcher.registry

    @router.get("/requests")
    async def requests() -> dict[str, Any]:
        """This server's answers under way, and the attempts on each worker. No text."""
        answers = [
            {
                "id": reply.id,
                "index": index,
                "stage": journey.stage,
                "workers": journey.workers,
                "failovers": journey.moves,
            }
            | {"prompt_tokens": journey.request.prompt_len, "completion_tokens": len(journey.tokens)}
            | {"seconds": time.monotonic() - reply.began}
            for reply in frontend.live
            for index, journey in enumerate(reply.journeys)
            if not journey.ended
        ]
        return {
            "requests": answers,
            "workers": {link.url: stats.request_ids for link, stats in await all_stats(registry)},
        }

    @router.post("/configure", openapi_extra=documented(ChangeBody))
    async def configure(request: Request) -> Response:
        """Without a url, speculation is switched on every worker."""
        body = await parse(request, ChangeBody)
        if body.change() == Change():
            raise RequestError("body", "give cordon, speculation or role")
        if is_balancer and not body.url and (body.role or body.cordon is not None):
            raise RequestError("url", "is needed to cordon a worker or to change its role")
        url = body.url.rstrip("/") if body.url else None
        await registry.await_rejoins(url)
        links = [link for link in registry.links if url in (None, link.url)]
        if body.url and not links:
            raise RequestError("url", f"no worker at {body.url} is connected")
        if not links and not is_balancer:
            raise UnavailableError("the worker is starting")
        await asyncio.gather(*(link.configure(body.change()) for link in links))
        if body.role:  # so that the operator's next call finds the worker, in its new role
            await registry.await_rejoins(url, leaving=links)
        return Response()

    if not is_balancer:
        return router

    @router.post("/add_worker", openapi_extra=documented(WorkerBody))
    async def add_worker(request: Request) -> Response:
        url = (await parse(request, WorkerBody)).url
        if not check_url(url):
            raise RequestError("url", "must be like http://10.0.0.5:30000")
        registry.add(Member(url.rstrip("/"), role=""))
        return Response()

    @router.post("/remove_worker", openapi_extra=documented(WorkerBody))
    async def remove_worker(request: Request) -> Response:
        if (url := (await parse(request, WorkerBody)).url.rstrip("/")) not in registry.members:
            raise RequestError("url", f"{url} is not a member")
        registry.remove(url)
        return Response()

    return router
