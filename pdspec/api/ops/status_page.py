"""Serves the status page's files. They are the same for all; the data that they show needs the key."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_PAGE = "index.html"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Read once, so that an upgrade in place cannot give an old server a new page.
_FILES = {
    file.name: file.read_bytes()
    for file in resources.files("pdspec.api.ops").joinpath("status").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_ASSETS = sorted(_FILES.keys() - {_PAGE})

PAGE_ROUTES = ("/", *(f"/status/{name}" for name in _ASSETS))

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the empty icon
    "base-uri 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def page() -> Response:
        return _file(_PAGE)

    @router.get("/status/{name}")
    async def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise HTTPException(404)
        return _file(name)

    return router


def _file(name: str) -> Response:
    return Response(_FILES[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)
