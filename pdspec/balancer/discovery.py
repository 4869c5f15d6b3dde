"""Follows a DNS name, such as a headless Service's, with one member for each of its addresses."""

import asyncio
import dataclasses
import ipaddress
import socket
from urllib.parse import urlsplit

from pdspec.balancer.registry import Member, Registry
from pdspec.rpc.streams import address

_REFRESH_SECONDS = 2.0


def is_name(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


async def follow(named: Member, registry: Registry) -> None:
    parts, known = urlsplit(named.url), set[str]()
    port = parts.port or (443 if parts.scheme == "https" else 80)
    while True:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, parts.hostname, port, 0, socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:  # the members stay: a name server's failure is not theirs
            registry.note(named.url, f"its name does not resolve ({error})")
        else:
            registry.note(named.url, None)
            urls = {f"{parts.scheme}://{address(str(entry[4][0]), port)}" for entry in found}
            for url in urls:
                registry.add(dataclasses.replace(named, url=url, tls_name=parts.hostname))
            for url in known - urls:
                registry.remove(url)
            known = urls
        await asyncio.sleep(_REFRESH_SECONDS)
