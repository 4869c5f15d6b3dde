"""The error body of the Messages API."""

from typing import Any

from pdspec.api.errors import Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_fields(failure: Failure) -> dict[str, Any]:
    default = "invalid_request_error" if failure.status < 500 else "api_error"
    return {"type": _TYPES.get(failure.status, default), "message": failure.message}


def error_body(failure: Failure) -> dict[str, Any]:
    return {"type": "error", "error": error_fields(failure)}
