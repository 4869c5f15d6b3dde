"""The status that each error gets, and the body that most dialects give it."""

import logging
from typing import Any, NamedTuple

from pdspec.core.errors import (
    ContextLengthError,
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


class Failure(NamedTuple):
    """An error as a client is told of it, in no dialect yet."""

    status: int
    message: str
    field: str | None = None
    code: str | None = None  # where clients know the cause by name


INTERNAL_ERROR = Failure(500, "an internal error; the server's log has the cause")


def describe_error(error: Exception) -> Failure:
    if isinstance(error, ContextLengthError):
        return Failure(400, str(error), error.field, "context_length_exceeded")
    if isinstance(error, RequestError):
        return Failure(400, str(error), error.field)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Failure(status, str(error))
    log.error("A request failed", exc_info=error)
    return INTERNAL_ERROR


def error_body(failure: Failure) -> dict[str, Any]:
    kind = "server_error"
    if failure.status < 500:
        kind = _CLIENT_ERROR_TYPES.get(failure.status, "invalid_request_error")
    code = failure.code or failure.status
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": code}}
