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
    parts = urlsplit(named.url)
    previous_urls: set[str] = set()
    port = parts.port or (443 if parts.scheme == "https" else 80)
    while True:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, parts.hostname, port, 0, socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The members stay: a name server's failure is not theirs.
            registry.note(named.url, f"its name does not resolve ({error})")
        else:
            registry.note(named.url, None)
            hosts = {str(socket_address[0]) for *_, socket_address in found}
            urls = {f"{parts.scheme}://{address(host, port)}" for host in hosts}
            for url in urls:
                registry.add(dataclasses.replace(named, url=url, tls_name=parts.hostname))
            for url in previous_urls - urls:
                registry.remove(url)
            previous_urls = urls
        await asyncio.sleep(_REFRESH_SECONDS)
