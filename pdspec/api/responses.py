"""Sends a response, as one JSON body or as server-sent events, and stops generating when the client hangs up."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pdspec.api.encoding import HasIteratorError, encode, encode_in_pieces
from pdspec.api.errors import Failure, describe_error, error_body
from pdspec.api.live_request import LiveRequest

# Of a stream, before others have a turn: sending to a fast reader never waits.
_BYTES_AT_ONCE = 32 << 10
# A client that neither reads nor hangs up is cut off this long after its deadline.
_GRACE_SECONDS = 5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class LiveResponse(Response):
    """Closes its request however the sending ends."""

    def __init__(self, live: LiveRequest) -> None:
        super().__init__()
        self._live = live

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        hang_up = asyncio.create_task(_await_hang_up(receive))
        scope["request_id"] = self._live.id
        try:
            await asyncio.wait(
                [sending, hang_up],
                timeout=self._live.seconds_allowed + _GRACE_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            self._live.close()
            hang_up.cancel()
            sending.cancel()
        if sending.done():
            sending.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class JsonResponse(LiveResponse):
    """`make_body` gives a value for `encode_in_pieces`, or a `str` that is encoded already. It may be async."""

    def __init__(self, live: LiveRequest, make_body: Callable[[], Any]) -> None:
        super().__init__(live)
        self._make_body = make_body

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await _finished_body(self._live, self._make_body)
        await Response(body, media_type="application/json")(scope, receive, send)


def _end_with_done(failure: Failure | None) -> bytes:
    error_frame = _frame(error_body(failure)) if failure else b""
    return error_frame + b"data: [DONE]\n\n"


class StreamResponse(LiveResponse):
    """An event is a value for `encode_in_pieces`, one that is encoded as a `str`, or the `bytes` of complete frames.

    `ending` gives the last bytes. Once the status has gone, only they can report a failure.
    """

    def __init__(
        self,
        live: LiveRequest,
        events: AsyncIterator[Any],
        ending: Callable[[Failure | None], bytes] = _end_with_done,
    ) -> None:
        super().__init__(live)
        self._events = events
        self._ending = ending

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._live.started()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        send_body = scope["send_body"]
        failure = None
        unbroken_bytes = 0
        try:
            async for event in self._events:
                try:
                    frame = _frame(event)
                except HasIteratorError:
                    frame = _frame(await encode_in_pieces(event))
                await send_body({"type": "http.response.body", "body": frame, "more_body": True})
                unbroken_bytes += len(frame)
                if unbroken_bytes > _BYTES_AT_ONCE:
                    unbroken_bytes = 0
                    await asyncio.sleep(0)
        except Exception as error:
            failure = describe_error(error)
        await send({"type": "http.response.body", "body": self._ending(failure)})


async def collect(live: LiveRequest, make_body: Callable[[], Any]) -> Any:
    """What a client would read from a `JsonResponse`."""
    try:
        return json.loads(await _finished_body(live, make_body))
    finally:
        live.close()


async def _finished_body(live: LiveRequest, make_body: Callable[[], Any]) -> str:
    async for _ in live.changes():
        pass
    body = make_body()
    if inspect.isawaitable(body):
        body = await body
    return body if isinstance(body, str) else await encode_in_pieces(body)


def _frame(event: Any) -> bytes:
    if isinstance(event, bytes):
        return event
    data = event if isinstance(event, str) else encode(event)
    return f"data: {data}\n\n".encode()


async def _await_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
