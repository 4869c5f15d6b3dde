"""Sends a reply, whole or as server-sent events, and stops the work when the client hangs up."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pdspec.api.live_request import Reply
from pdspec.core.errors import (
    DeadlineError,
    GenerationError,
    OverloadedError,
    OwnDeadlineError,
    RequestError,
    UnavailableError,
)

log = logging.getLogger(__name__)

_STATUSES = {
    OwnDeadlineError: 408,
    OverloadedError: 429,
    GenerationError: 500,
    UnavailableError: 503,
    DeadlineError: 504,
}
_BYTES_AT_ONCE = 32 << 10  # of a stream, before others have a turn: sending to a fast reader never waits
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return {
        "error": {"message": message, "type": kind if status < 500 else "server_error", "param": field, "code": status}
    }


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
    return Response(_encode(body), status, {"Retry-After": "1"} if status in (429, 503) else None, "application/json")


class ReplyResponse(Response):
    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        scope["request_id"] = self._reply.id
        try:
            # A client that neither reads nor hangs up is cut off once its deadline has passed.
            await asyncio.wait([sending, hang_up], timeout=self._reply.seconds + 5, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._reply.close()
            hang_up.cancel()
            sending.cancel()
        if sending.done():
            sending.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(ReplyResponse):
    """The body, or any of its fields, may be an iterator. That becomes a list, and other streams go on meanwhile."""

    def __init__(self, reply: Reply, body: Callable[[], Any]) -> None:
        super().__init__(reply)
        self._body = body

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._reply.changes():
            pass
        await Response(await _encode_whole(self._body()), media_type="application/json")(scope, receive, send)


class StreamResponse(ReplyResponse):
    def __init__(self, reply: Reply, events: AsyncIterator[Any]) -> None:
        super().__init__(reply)
        self._events = events

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._reply.started()
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending, send_body = b"", scope["send_body"]
        unbroken_bytes = 0
        try:
            async for event in self._events:
                frame = _frame(event)
                await send_body({"type": "http.response.body", "body": frame, "more_body": True})
                unbroken_bytes += len(frame)
                if unbroken_bytes > _BYTES_AT_ONCE:
                    unbroken_bytes = 0
                    await asyncio.sleep(0)
        except Exception as error:  # the status has gone, so the stream itself must say so
            ending = _frame(describe_error(error))
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _encode_whole(body: Any) -> str:
    if isinstance(body, dict):
        fields = [f"{_encode(name)}:{await _encode_list(value)}" for name, value in body.items()]
        return "{" + ",".join(fields) + "}"
    return await _encode_list(body)


async def _encode_list(value: Any) -> str:
    if not isinstance(value, Iterator):
        return _encode(value)
    items: list[str] = []
    for item in value:
        if items:
            await asyncio.sleep(0)
        items.append(_encode(item))
    return "[" + ",".join(items) + "]"


def _frame(event: Any) -> bytes:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return f"data: {_encode(event)}\n\n".encode()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
