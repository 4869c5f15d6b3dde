"""The HTTP application of a balancer or a worker."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from pdspec import __version__
from pdspec.api.dialects import ROUTES, error_response
from pdspec.api.errors import INTERNAL_ERROR, Failure, describe_error
from pdspec.api.frontend import Frontend
from pdspec.api.gate import CLIENT_LEFT, KeyCheck, Recorder, allow_origins
from pdspec.api.ops.admin import admin_routes
from pdspec.api.ops.models import model_routes
from pdspec.api.ops.operations import operations_routes
from pdspec.api.ops.roster import Roster
from pdspec.api.ops.status_page import page_routes
from pdspec.api.parsing import BodyReader
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError


def create_app(
    frontend: Frontend,
    security: Security,
    grpc_port: int | None = None,
    generates: bool = True,
    owns_workers: bool = True,
    roster: Roster | None = None,
) -> ASGIApp:
    """A worker gives its `grpc_port`, and `generates` only if it is colocated. A balancer gives its `roster`."""
    dispatcher = frontend.dispatcher
    is_balancer = grpc_port is None
    roster = roster or Roster(dispatcher.registry, owns_workers)
    routers = [routes(frontend) for routes in ROUTES if generates]
    routers.append(model_routes(dispatcher.registry, is_balancer))
    routers.append(operations_routes(frontend, roster, grpc_port, owns_workers))
    routers.append(page_routes())
    routers.append(admin_routes(frontend, is_balancer))

    def longest_context() -> int | None:
        return max((client.info.context_length for client in dispatcher.registry.clients), default=None)

    app = FastAPI(title="pdspec", version=__version__, docs_url=None, redoc_url=None)
    app.state.body_reader = BodyReader(longest_context, dispatcher.registry.takes_images)
    for router in routers:
        app.include_router(router)

    @app.exception_handler(PdspecError)
    async def refuse(request: Request, error: PdspecError) -> Response:
        return error_response(request.scope["path"], describe_error(error))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        # The server logs the error, as it is raised again after this.
        return error_response(request.scope["path"], INTERNAL_ERROR)

    @app.exception_handler(ClientDisconnect)
    async def ignore(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_LEFT)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        if not generates:
            message += "; this worker has one role, and requests go to the balancer"
        response = error_response(request.scope["path"], Failure(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    guarded = allow_origins(KeyCheck(app, security), dispatcher.config.allowed_origins)
    all_routes = [route for router in (app.router, *routers) for route in router.routes]
    return Recorder(guarded, all_routes, dispatcher.metrics.responses)
