"""What `pdspec chat` and `pdspec bench` say of a server that they cannot use, in terms of their own flags."""

import json
import os
import ssl
from urllib.parse import urlsplit

from pdspec.core.errors import ConfigError, PdspecError

CHECK_SECONDS = 30  # for the list of models, with which a command first tries a server

_SHOWN_CHARACTERS = 300


def base_url(given: str) -> str:
    """Without the /v1 that OpenAI's clients are given."""
    try:
        parts = urlsplit(given)
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise ConfigError(f"--url takes a URL such as http://127.0.0.1:8000, not {given!r}")
    return given.rstrip("/").removesuffix("/v1")


def key_headers(key: str | None) -> dict[str, str]:
    if not key:
        return {}
    if not key.isprintable():  # the HTTP libraries' own errors would show the key
        raise ConfigError("the API key has a line break or another control character")
    return {"Authorization": f"Bearer {key}"}


def check_key(url: str, status: int, has_key: bool) -> None:
    """Raises if a response's status is a refusal of the key."""
    if status != 401:
        return
    if has_key:
        raise PdspecError(f"{url} refused the API key; check --api-key, or else $PDSPEC_API_KEY")
    raise PdspecError(f"{url} needs an API key; give --api-key, or set PDSPEC_API_KEY")


def unreachable(url: str, error: BaseException) -> PdspecError:
    reason = str(error)
    if isinstance(error, TimeoutError):
        reason = "it did not respond in time"
    elif isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and (error.errno or 0) > 0:
        reason = os.strerror(error.errno or 0)
    return PdspecError(f"cannot reach {url}: {reason}; check --url, and that the server has started")


def describe_refusal(status: int, body: str) -> str:
    """The server's own message, or else the start of what it, or a proxy before it, sent."""
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = " ".join(body.split())[:_SHOWN_CHARACTERS]
    return f"{status}: {message}"
