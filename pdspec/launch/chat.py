"""`pdspec chat`: a terminal client that shows speed and acceptance."""

import base64
import contextlib
import json
import shlex
import sys
import time
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

from PIL import Image

from pdspec.bench.client import CHECK_SECONDS, base_url, check_key, describe_refusal, key_headers, unreachable
from pdspec.core.errors import ImageError, PdspecError
from pdspec.core.pictures import open_picture
from pdspec.launch.settings import api_key


def run(args: Namespace, argv: list[str]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its line editing)
    _open(args, "/v1/models", timeout=CHECK_SECONDS).close()  # so that nobody types a question in vain
    failed = 0
    opening = [{"role": "system", "content": args.system}] if args.system else []
    history: list[dict[str, Any]] = list(opening)
    images: list[dict[str, Any]] = []  # for the next message
    print(_dim(f"Chatting with {args.url}. /image FILE attaches a picture, /clear forgets all, and Ctrl-D leaves."))
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            command, _, argument = line.partition(" ")
            if line == "/clear":
                history = list(opening)
                images = []
            elif command == "/image":
                images += _attach(argument)
            elif line:
                question = [*images, {"type": "text", "text": line}] if images else line
                images = []
                messages = [*history, {"role": "user", "content": question}]
                content = _print_response(args, messages)
                if content is None:
                    failed += 1
                else:
                    history = [*messages, {"role": "assistant", "content": content}]
    if failed and not sys.stdin.isatty():  # a person has seen each error, and a script has only the exit status
        raise PdspecError(f"{failed} of the messages got no complete response")


def _attach(name: str) -> list[dict[str, Any]]:
    """The image part for a file, or none after an error. A terminal quotes the name of a file that is dropped on it."""
    name = name.strip()
    try:
        path = Path(name).expanduser()
        if not path.is_file():
            path = Path(" ".join(shlex.split(name))).expanduser()
        data = path.read_bytes()
        picture = open_picture(data)
    except (OSError, ValueError, RuntimeError, ImageError) as error:
        print(f"/image {name}: {error}", file=sys.stderr)
        return []
    print(_dim(f"[{path.name}, {picture.width} by {picture.height}, goes with your next message]"))
    url = f"data:{Image.MIME[picture.format or '']};base64,{base64.b64encode(data).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def _print_response(args: Namespace, messages: list[dict[str, Any]]) -> str | None:
    """Returns its content, or None after an error."""
    body = {
        "messages": messages,
        "temperature": args.temperature,
        "max_tokens": args.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    content = ""
    times = [time.monotonic()]  # of the request, and then of each delta
    usage: dict[str, Any] = {}
    speculation: dict[str, Any] = {}
    try:
        for event in _events(args, body):
            if "error" in event:
                print(f"\n{_printable(event['error']['message'])}", file=sys.stderr)
                return None
            usage = event.get("usage") or usage
            if "pdspec" in event:
                speculation = event["pdspec"][0]
            for choice in event["choices"]:
                reasoning = choice["delta"].get("reasoning_content") or ""
                text = choice["delta"].get("content") or ""
                print(_dim(_printable(reasoning)) + _printable(text), end="", flush=True)
                content += text
                times.append(time.monotonic())
    except KeyboardInterrupt:
        print(_dim(" [stopped]"))
        return content
    print("\n" + _dim(_figures(usage.get("completion_tokens", 0), times, speculation)))
    return content


def _figures(tokens: int, times: list[float], speculation: dict[str, Any]) -> str:
    sent_at, *delta_times = times
    first_token_at = delta_times[0] if delta_times else sent_at
    figures = [f"{tokens} tokens", f"first after {first_token_at - sent_at:.2f} s"]
    if len(delta_times) > 1:
        speed = (tokens - 1) / (delta_times[-1] - first_token_at)
        figures.append(f"then {speed:.1f} a second")
    if speculation:
        figures.append(f"{speculation['spec_accept_length']:.2f} a step")
        figures.append(f"{speculation['spec_accept_rate']:.0%} of draft tokens accepted")
    return f"[{', '.join(figures)}]"


def _events(args: Namespace, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A response's chunks. An error of this request alone is the last of them; one that would recur is raised."""
    finished = False
    with _open(args, "/v1/chat/completions", body) as response:
        if response.status != 200:
            message = describe_refusal(response.status, response.read().decode(errors="replace"))
            if response.status in (404, 405):
                raise PdspecError(f"{args.url} serves no chats; check --url. It said {_printable(message)}")
            yield {"error": {"message": message}}
            return
        with contextlib.suppress(OSError, HTTPException, ValueError):  # the stream was cut
            for line in response:
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data.startswith(b"{"):
                    event = json.loads(data)
                    finished |= any(choice.get("finish_reason") for choice in event.get("choices", ()))
                    yield event
    if not finished:
        yield {"error": {"message": f"the response from {args.url} ended before it was complete"}}


def _open(args: Namespace, route: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
    """The response, whatever its status. Raises if none comes, or if it refuses the key."""
    key = api_key(args)
    headers = {"Content-Type": "application/json", **key_headers(key)}
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(base_url(args.url) + route, data, headers)
    try:
        return urllib.request.urlopen(request, timeout=timeout)
    except urllib.error.HTTPError as response:
        check_key(args.url, response.code, has_key=bool(key))
        return response
    except urllib.error.URLError as error:
        raise unreachable(args.url, error.reason if isinstance(error.reason, OSError) else error) from error
    except (OSError, HTTPException, ValueError) as error:
        raise unreachable(args.url, error) from error


def _printable(text: str) -> str:
    """A model's text must not be able to steer the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def _dim(text: str) -> str:
    return f"\033[2m{text}\033[0m" if text and sys.stdout.isatty() else text
