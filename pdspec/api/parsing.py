"""The one place where a request's body is read and validated."""

import asyncio
import json
import json.scanner
import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from pdspec.api.fields import Body
from pdspec.core.errors import RequestError

MAX_BODY_BYTES = 16 << 20

# About 5 ms of parsing, beyond which it is done off the event loop.
_LARGE_BODY_BYTES = 256 << 10
_OPENS_LIST = re.compile(r"\s*\[")

Parsed = TypeVar("Parsed", bound=Body)


async def parse(request: Request, kind: type[Parsed]) -> Parsed:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise RequestError("body", f"is over the limit of {MAX_BODY_BYTES} bytes")
    if len(raw) > _LARGE_BODY_BYTES:
        return await asyncio.to_thread(_parse, raw, kind, _BatchDecoder)
    return _parse(raw, kind)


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


class _BatchDecoder(json.JSONDecoder):
    """Reads a list of lists an item at a time. The C scanner keeps the GIL until it has read all that it is given."""

    def __init__(self) -> None:
        super().__init__()
        scan_in_c = json.scanner.make_scanner(self)  # type: ignore[arg-type]

        def parse_array(position: tuple[str, int], scan_in_python: object) -> Any:
            text, after_bracket = position
            if _OPENS_LIST.match(text, after_bracket):
                return json.decoder.JSONArray(position, scan_in_c)  # type: ignore[attr-defined]
            return scan_in_c(text, after_bracket - 1)

        self.parse_array = parse_array
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _parse(raw: bytearray, kind: type[Parsed], decoder: type[json.JSONDecoder] | None = None) -> Parsed:
    try:
        body = json.loads(raw, cls=decoder)
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    return validate(body, kind)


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
