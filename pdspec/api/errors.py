"""The status and the body that each error gets."""

import json
import logging
from typing import Any

from starlette.responses import Response

from pdspec.core.errors import (
    DeadlineError,
    GenerationError,
    OverloadedError,
    OwnDeadlineError,
    RequestError,
    UnavailableError,
)

log = logging.getLogger(__name__)

# A subclass comes before its base.
_STATUSES = {
    OwnDeadlineError: 408,
    OverloadedError: 429,
    GenerationError: 500,
    UnavailableError: 503,
    DeadlineError: 504,
}
_CLIENT_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_WORTH_RETRYING = (429, 503)


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = "server_error"
    if status < 500:
        kind = _CLIENT_ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


INTERNAL_ERROR = error_body(500, "an internal error; the server's log has the cause")


def describe_error(error: Exception) -> dict[str, Any]:
    if isinstance(error, RequestError):
        return error_body(400, str(error), error.field)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return error_body(status, str(error))
    log.error("A request failed", exc_info=error)
    return INTERNAL_ERROR


def error_response(body: dict[str, Any]) -> Response:
    status = body["error"]["code"]
    headers = {"Retry-After": "1"} if status in _WORTH_RETRYING else None
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")
