"""`pdspec chat`: a terminal client that shows speed and acceptance."""

import contextlib
import json
import sys
import time
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from pdspec.core.errors import PdspecError
from pdspec.launch.settings import api_key


def run(args: Namespace, argv: list[str]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its line editing)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    history = list(opening)
    print(_dim(f"Chatting with {args.url}. /clear forgets the conversation, and Ctrl-D leaves."))
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " * sys.stdin.isatty()).strip()) == "/clear":
                history = list(opening)
            elif line and (answer := _answer(args, [*history, {"role": "user", "content": line}])) is not None:
                history += [{"role": "user", "content": line}, {"role": "assistant", "content": answer}]


def _answer(args: Namespace, messages: list[dict[str, str]]) -> str | None:
    body = {"messages": messages, "temperature": args.temperature, "max_tokens": args.max_tokens}
    answer, times, usage, report = "", [time.monotonic()], dict[str, Any](), dict[str, Any]()
    try:
        for event in _events(args, body | {"stream": True, "stream_options": {"include_usage": True}}):
            if "error" in event:
                print(f"\n{event['error']['message']}", file=sys.stderr)
                return None
            usage, report = event.get("usage") or usage, event.get("pdspec", [report])[0]
            for delta in (choice["delta"] for choice in event["choices"]):
                text = delta.get("content") or ""
                print(_dim(_printable(delta.get("reasoning_content", ""))) + _printable(text), end="", flush=True)
                answer += text
                times.append(time.monotonic())
    except KeyboardInterrupt:
        print(_dim(" [stopped]"))
        return answer
    tokens = usage.get("completion_tokens", 0)
    figures = [f"{tokens} tokens", f"first after {times[min(1, len(times) - 1)] - times[0]:.2f} s"]
    if len(times) > 2:
        figures.append(f"then {(tokens - 1) / (times[-1] - times[1]):.1f} a second")
    if report:
        figures.append(
            f"{report['spec_accept_length']:.2f} a step, {report['spec_accept_rate']:.0%} of guesses accepted"
        )
    print("\n" + _dim(f"[{', '.join(figures)}]"))
    return answer


def _events(args: Namespace, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if (key := api_key(args)) else {}
    )
    try:
        request = urllib.request.Request(
            f"{args.url.rstrip('/')}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
    except urllib.error.HTTPError as error:
        text = error.read().decode(errors="replace")
        yield json.loads(text) if text.startswith('{"error"') else {"error": {"message": f"{error.code}: {text}"}}
    except (OSError, ValueError) as error:
        raise PdspecError(f"cannot reach {args.url}: {getattr(error, 'reason', error)}") from error


def _printable(text: str) -> str:
    """A model's text must not be able to steer the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def _dim(text: str) -> str:
    return f"\033[2m{text}\033[0m" if text and sys.stdout.isatty() else text
