"""The HTTP application of a balancer or a worker."""

import hmac

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdspec import __version__
from pdspec.api.dialects import ROUTES, error_response
from pdspec.api.errors import INTERNAL_ERROR, Failure, describe_error
from pdspec.api.frontend import Frontend
from pdspec.api.ops import admin
from pdspec.api.ops.operations import OPEN_ROUTES, operations_routes
from pdspec.api.origin import request_id
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError


def create_app(
    frontend: Frontend,
    security: Security,
    grpc_port: int | None = None,
    generates: bool = True,
    owns_workers: bool = True,
) -> ASGIApp:
    """A worker gives its `grpc_port`, and `generates` only if it is colocated."""
    app = FastAPI(title="pdspec", version=__version__, docs_url=None, redoc_url=None)
    if generates:
        for routes in ROUTES:
            app.include_router(routes(frontend))
    app.include_router(operations_routes(frontend, grpc_port, owns_workers))
    app.include_router(admin.admin_routes(frontend, is_balancer=grpc_port is None))

    @app.exception_handler(PdspecError)
    async def refuse(request: Request, error: PdspecError) -> Response:
        return error_response(request.scope["path"], describe_error(error))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        # The server logs the error, as it is raised again after this.
        return error_response(request.scope["path"], INTERNAL_ERROR)

    @app.exception_handler(ClientDisconnect)
    async def ignore(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        if not generates:
            message += "; this worker has one role, and requests go to the balancer"
        response = error_response(request.scope["path"], Failure(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    return _Gate(app, security)


class _Gate:
    """Checks the key, and gives every response its request's id."""

    def __init__(self, app: ASGIApp, security: Security) -> None:
        self._app = app
        self._security = security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                id = scope.get("request_id") or request_id(Request(scope))
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id.encode())]
            await send(message)

        scope["send_body"] = send  # for a stream's events, which no middleware needs to see
        handler = self._refusal(scope) or self._app
        await handler(scope, receive, send_with_id)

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
