"""The one place where a request's body is read and validated."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from pdspec.api.fields import Body
from pdspec.api.large_json import MAX_VALUES, LargeDecoder
from pdspec.api.prompts import COUNTED_CONTEXTS
from pdspec.api.threads import HUGE, body_size, huge_thread_free, run_for_body
from pdspec.core.errors import ContextLengthError, OverloadedError, RequestError
from pdspec.core.images import MAX_REQUEST_BYTES

MAX_BODY_BYTES = 16 << 20

# About 5 ms of parsing, beyond which it is done off the event loop.
_LARGE_BODY_BYTES = 256 << 10
# Of all the large bodies that are being read, or wait to be parsed.
_MAX_HELD_BYTES = 128 << 20

Parsed = TypeVar("Parsed", bound=Body)


async def parse(request: Request, kind: type[Parsed]) -> Parsed:
    reader: BodyReader = request.app.state.body_reader
    return await reader.read(request, kind)


class BodyReader:
    """One for each server. It bounds the memory that bodies take together."""

    def __init__(self, longest_context: Callable[[], int | None], takes_images: Callable[[], bool]) -> None:
        self._takes_images = takes_images
        self._longest_context = longest_context  # None until a worker has joined
        self._held_bytes = 0
        self._chunk_turn = asyncio.Lock()
        self._huge_turn = asyncio.Lock()

    async def read(self, request: Request, kind: type[Parsed]) -> Parsed:
        limit = MAX_REQUEST_BYTES if self._takes_images() else MAX_BODY_BYTES
        _check_size(int(request.headers.get("content-length", 0)), limit)
        raw = bytearray()
        held = 0
        try:
            async for chunk in request.stream():
                raw += chunk
                _check_size(len(raw), limit)
                # Bytes count as they come, so a client that promises many and sends few holds no room.
                if len(raw) > _LARGE_BODY_BYTES:
                    self._hold(len(raw) - held)
                    held = len(raw)
                    await self._take_turn()
            body_size.set(len(raw))
            return await self._parse(raw, kind)
        finally:
            self._held_bytes -= held

    async def _take_turn(self) -> None:
        """Of all large bodies together, a pass of the event loop reads one chunk. A short request needs many passes."""
        async with self._chunk_turn:
            await asyncio.sleep(0)

    def _hold(self, size: int) -> None:
        if self._held_bytes + size > _MAX_HELD_BYTES:
            raise OverloadedError(f"over {_MAX_HELD_BYTES} bytes of large bodies are waiting to be parsed")
        self._held_bytes += size

    async def _parse(self, raw: bytearray, kind: type[Parsed]) -> Parsed:
        if len(raw) <= _LARGE_BODY_BYTES:
            with _json_errors():
                body = json.loads(raw)
            return validate(body, kind)
        if len(raw) <= HUGE:
            return await run_for_body(_parse_large, raw, kind, self._longest_context())
        async with self._huge_turn:
            await huge_thread_free()
            return await run_for_body(_parse_large, raw, kind, self._longest_context())


def documented(kind: type[Body]) -> dict[str, Any]:
    """What FastAPI needs to describe a route whose body `parse` reads."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(part: Any) -> Any:
        if isinstance(part, list):
            return [inline(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            part = definitions[part["$ref"].rpartition("/")[2]]
        return {key: inline(value) for key, value in part.items()}

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError("body", f"is over the limit of {limit} bytes")


def _parse_large(raw: bytearray, kind: type[Parsed], context: int | None) -> Parsed:
    max_ids = max(COUNTED_CONTEXTS * context, MAX_VALUES) if context else MAX_BODY_BYTES
    decoder = LargeDecoder(max_ids)
    with _json_errors():
        body = decoder.load(raw)
    parsed = validate(body, kind)  # first, as a bad id says more than their number does
    if context and decoder.too_long:
        field, num_tokens = decoder.too_long
        raise ContextLengthError(field, context, num_tokens)
    return parsed


@contextlib.contextmanager
def _json_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None


def validate(body: Any, kind: type[Parsed]) -> Parsed:
    """Makes a Python value into a body, or names its first bad field."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise _describe(error) from None


def _describe(error: ValidationError) -> RequestError:
    """Names the first bad field. Of a union's complaints, the telling one is from the member that got furthest."""

    def progress(problem: ErrorDetails) -> tuple[bool, int]:
        had_right_type = not problem["type"].endswith("_type")
        return had_right_type, len(problem["loc"])

    problems = error.errors(include_url=False, include_input=False)
    first_field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == first_field), key=progress)
    path = [str(part) for part in problem["loc"] if _is_in_body(part)]
    message = problem["msg"]
    return RequestError(".".join(path) or "body", message[0].lower() + message[1:])


def _is_in_body(part: int | str) -> bool:
    """Whether a part of an error's location is an index or a field, and not the name of a union's member."""
    if isinstance(part, int):
        return True
    if part in ("str", "int", "float", "bool"):
        return False
    return part.isascii() and part.isidentifier() and part.islower()
