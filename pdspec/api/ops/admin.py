"""The routes with which an operator changes a running cluster. They need the cluster token."""

import asyncio
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import Body, Name
from pdspec.api.frontend import Frontend
from pdspec.api.live_request import LiveRequest
from pdspec.api.ops.reports import all_stats
from pdspec.api.parsing import documented, parse
from pdspec.balancer.registry import Member, check_url
from pdspec.balancer.request_state import RequestState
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
        return Change(
            state={None: "", True: CORDONED, False: SERVING}[self.cordon],
            speculation={None: "", True: "on", False: "off"}[self.speculation],
            role=self.role or "",
        )


def admin_routes(frontend: Frontend, is_balancer: bool) -> APIRouter:
    router = APIRouter(prefix=PREFIX)
    registry = frontend.dispatcher.registry

    @router.get("/requests")
    async def requests() -> dict[str, Any]:
        """This server's requests under way, and the attempts on each worker. No text."""
        choices = [
            _describe_choice(live, state) for live in frontend.live for state in live.request_states if not state.ended
        ]
        attempts = {client.url: stats.request_ids for client, stats in await all_stats(registry)}
        return {"requests": choices, "workers": attempts}

    @router.post("/configure", openapi_extra=documented(ChangeBody))
    async def configure(request: Request) -> Response:
        """Without a url, speculation is switched on every worker."""
        body = await parse(request, ChangeBody)
        change = body.change()
        if change == Change():
            raise RequestError("body", "give cordon, speculation or role")
        if is_balancer and not body.url and (body.role or body.cordon is not None):
            raise RequestError("url", "is needed to cordon a worker or to change its role")
        url = body.url.rstrip("/") if body.url else None
        await registry.await_rejoins(url)
        clients = [client for client in registry.clients if url in (None, client.url)]
        if body.url and not clients:
            raise RequestError("url", f"no worker at {body.url} is connected")
        if not clients and not is_balancer:
            raise UnavailableError("the worker is starting")
        await asyncio.gather(*(client.configure(change) for client in clients))
        if body.role:
            # So that the operator's next call finds the worker, in its new role.
            await registry.await_rejoins(url, leaving=clients)
        return Response()

    if not is_balancer:
        return router

    @router.post("/add_worker", openapi_extra=documented(WorkerBody))
    async def add_worker(request: Request) -> Response:
        body = await parse(request, WorkerBody)
        if not check_url(body.url):
            raise RequestError("url", "must be like http://10.0.0.5:30000")
        registry.add(Member(body.url.rstrip("/"), role=""))
        return Response()

    @router.post("/remove_worker", openapi_extra=documented(WorkerBody))
    async def remove_worker(request: Request) -> Response:
        body = await parse(request, WorkerBody)
        url = body.url.rstrip("/")
        if url not in registry.members:
            raise RequestError("url", f"{url} is not a member")
        registry.remove(url)
        return Response()

    return router


def _describe_choice(live: LiveRequest, state: RequestState) -> dict[str, Any]:
    return {
        "id": live.id,
        "index": state.index,
        "stage": state.stage,
        "workers": state.workers,
        "failovers": state.failovers,
        "prompt_tokens": state.request.prompt_len,
        "completion_tokens": len(state.tokens),
        "seconds": time.monotonic() - live.began,
    }
