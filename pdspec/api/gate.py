"""What every request passes on its way to a route: its id and count, CORS, and the key."""

import hmac
import logging
from collections.abc import Iterable, Sequence

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdspec.api.dialects import error_response
from pdspec.api.errors import Failure
from pdspec.api.ops import admin
from pdspec.api.ops.operations import OPEN_ROUTES
from pdspec.api.origin import request_id
from pdspec.core.config import Security

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx counts a request whose client hung up before its response began

_LOGGED_BYTES = 1000


class Recorder:
    """Gives every response its request's id, counts it, and logs it if the server is the cause of a refusal."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute], responses: Counter) -> None:
        self._app = app
        self._responses = responses
        self._patterns = {route.path_format: route.path_regex for route in routes if isinstance(route, Route)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None
        id = ""

        async def send_and_record(message: Message) -> None:
            nonlocal status, id
            if message["type"] == "http.response.start":
                status = message["status"]
                id = scope.get("request_id") or request_id(Request(scope))
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id.encode())]
                self._count(scope, status)
            elif status and (status >= 500 or status == 429):
                self._log_refusal(scope, id, status, message["body"])
            await send(message)

        scope["send_body"] = send  # for a stream's events, which no middleware needs to see
        await self._app(scope, receive, send_and_record)
        if status is None:
            self._count(scope, CLIENT_LEFT)

    def _count(self, scope: Scope, status: int) -> None:
        self._responses.labels(self._route(scope["path"]), status).inc()

    def _log_refusal(self, scope: Scope, id: str, status: int, body: bytes) -> None:
        # Probes and scrapes come every second or so, and are refused throughout a start or a drain.
        level = logging.DEBUG if scope["method"] == "GET" else logging.WARNING
        route = self._route(scope["path"])
        reason = body[:_LOGGED_BYTES].decode(errors="replace")
        log.log(level, "Request %s: %s gave %d: %s", id, route, status, reason, extra={"request": id})

    def _route(self, path: str) -> str:
        """One of a fixed set, whatever the client sends."""
        if path in self._patterns:
            return path
        matches = (route for route, pattern in self._patterns.items() if pattern.match(path))
        return next(matches, "other")


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """It goes before the key's check, as a browser sends no key with a preflight, and must be able to read a 401."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After"],
    )


class KeyCheck:
    def __init__(self, app: ASGIApp, security: Security) -> None:
        self._app = app
        self._security = security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._refusal(scope) or self._app
        await handler(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        security = self._security
        if scope["path"].startswith(admin.PREFIX):
            if not security.token:
                message = "the admin routes are off until --cluster-token is given"
                return error_response(scope["path"], Failure(403, message))
            return _check_key(scope, "cluster token", [security.token])
        if security.api_key and scope["path"] not in OPEN_ROUTES:
            keys = [security.api_key]
            if security.cluster_token:
                keys.append(security.cluster_token)
            return _check_key(scope, "API key", keys)
        return None


def _check_key(scope: Scope, key_name: str, keys: list[str]) -> Response | None:
    """A refusal, unless either header holds one of the keys. Some clients fill the other with a placeholder."""
    headers = Headers(scope=scope)
    offers = [headers.get("x-api-key", "")]
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offers.append(bearer)
    if any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers for key in keys):
        return None
    message = f"give the {key_name} as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'"
    return error_response(scope["path"], Failure(401, message))
