"""The dialects that a server speaks, and the form in which each reports an error."""

import json

from starlette.responses import Response

from pdspec.api.anthropic import errors as anthropic_errors
from pdspec.api.anthropic.routes import PREFIX, messages_routes
from pdspec.api.errors import Failure, error_body
from pdspec.api.openai.chat import chat_routes
from pdspec.api.openai.completions import completion_routes
from pdspec.api.openai.responses.routes import responses_routes
from pdspec.api.openai.tokenize import tokenize_routes
from pdspec.api.sglang.generate import generate_routes

ROUTES = (chat_routes, completion_routes, responses_routes, messages_routes, generate_routes, tokenize_routes)

_WORTH_RETRYING = (429, 503)


def error_response(path: str, failure: Failure) -> Response:
    """In the dialect of the route at `path`."""
    body = anthropic_errors.error_body(failure) if path.startswith(PREFIX) else error_body(failure)
    headers = {"Retry-After": "1"} if failure.status in _WORTH_RETRYING else None
    return Response(json.dumps(body, separators=(",", ":")), failure.status, headers, "application/json")
