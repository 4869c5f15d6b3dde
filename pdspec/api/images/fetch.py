"""Fetches an image by URL, from the hosts that the operator has listed and from no others."""

import asyncio
from collections.abc import Collection

import aiohttp
from yarl import URL

from pdspec import __version__
from pdspec.core.errors import ImageError
from pdspec.core.images import MAX_IMAGE_BYTES

FETCH_SECONDS = 10  # for one image, with its redirects
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
# Uncompressed, so that the bytes that are counted are those that are kept.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"pdspec/{__version__}"}


async def fetch(address: str, hosts: Collection[str]) -> bytes:
    """Each of `hosts` is a name or an address, and may have a port."""
    if not hosts:
        raise ImageError("is a URL, and this server fetches none (--allowed-media-domains); send a data URL")
    try:
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as http,
        ):
            return await _follow(http, URL(address), hosts)
    except TimeoutError:
        raise ImageError(f"was not fetched within {FETCH_SECONDS} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise ImageError(f"could not be fetched: {str(error)[:200]}") from None


async def _follow(http: aiohttp.ClientSession, url: URL, hosts: Collection[str]) -> bytes:
    """The URL that is checked is the very object that is fetched, so no two parsers can differ on its host."""
    relation = "is at"
    for _ in range(1 + _MAX_REDIRECTS):
        host = url.host_subcomponent or ""
        is_listed = host in hosts or f"{host}:{url.port}" in hosts
        if url.scheme not in ("http", "https") or not is_listed:
            origin = f"{url.scheme}://{url.host_port_subcomponent or ''}"
            raise ImageError(f"{relation} {origin[:200]}, which is not among --allowed-media-domains")
        async with http.get(url, allow_redirects=False) as response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return await _read(response)
            url = url.join(URL(response.headers["Location"]))
            relation = "redirects to"
    raise ImageError(f"redirects more than {_MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise ImageError(f"could not be fetched: its server answered {response.status}")
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if max(len(data), response.content_length or 0) > MAX_IMAGE_BYTES:
            raise ImageError(f"is over the limit of {MAX_IMAGE_BYTES} bytes")
    return bytes(data)
