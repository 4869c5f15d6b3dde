"""Who sent a request, and under which id. `pdspec.Engine` has no HTTP request, and makes its own."""

import hashlib
import re
import secrets
import uuid
from dataclasses import dataclass

from starlette.requests import Request

_USABLE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_KEY = secrets.token_bytes(16)  # so that a caller's name cannot be used to search for an API key


@dataclass(frozen=True, slots=True)
class Origin:
    request_id: str
    address: str = ""
    caller: str = ""  # names its address, its key and the body's `user` together, and reveals none of them
    traceparent: str = ""


def origin_of(http: Request, user: object = None, rid: object = None) -> Origin:
    """For a proxy that it trusts, the HTTP server has already taken the address from X-Forwarded-For."""
    address = http.client.host if http.client else ""
    key = http.headers.get("authorization") or http.headers.get("x-api-key")
    marks = ascii((address, key, user))
    caller = hashlib.blake2b(marks.encode(), key=_KEY, digest_size=8).hexdigest()
    return Origin(request_id(http, rid), address, caller, http.headers.get("traceparent", ""))


def request_id(http: Request, rid: object = None) -> str:
    """The client's own, if it is fit for a header and a log line."""
    for offered in (http.headers.get("x-request-id"), rid):
        if isinstance(offered, str) and _USABLE_ID.fullmatch(offered):
            return offered
    return uuid.uuid4().hex
