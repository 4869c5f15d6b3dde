"""SmolVLM-256M-Instruct under `pdspec up`, against transformers, in turns: `python -m benchmarks.images`.

Both start from a JPEG file's bytes, and use every core. Speculation is off. The exit status is 1 if a target is missed.
"""

import argparse
import io
import itertools
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks import servers
from tests.real_models.download import SMOLVLM
from tests.support.client import Client
from tests.support.pictures import drawn, noise, question, saved

_QUESTIONS = ("Describe this picture.", "What colour is the shape?")
_TOKENS = 65
_PHOTOGRAPH = (4032, 3024)
_CHAT = "/v1/chat/completions"


class Transformers:
    """A streamer for its own `generate`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)
        self._times: list[float] = []

    def ask(self, file: bytes, text: str) -> list[float]:
        """When it began, and when each token came."""
        self._times = []
        began = time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=prompt, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        self._model.generate(**inputs, do_sample=False, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS, streamer=self)
        return [began, *self._times[1:]]  # the first that it puts is the prompt

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ask(client: Client, file: bytes, text: str) -> list[float]:
    """When it began, and when each token came."""
    times = [time.perf_counter()]
    for chunk in client.stream(_CHAT, question(file, text, tokens=_TOKENS)):
        for choice in chunk["choices"]:
            times += [time.perf_counter()] * len(choice.get("token_ids") or ())
    return times


def gaps_beside(client: Client, work: Callable[[], object]) -> list[float]:
    """Between the tokens of a stream of text, while `work` runs."""
    thread = threading.Thread(target=work)
    times: list[float] = []
    for index, _ in enumerate(client.stream(_CHAT, question("Tell a story.", tokens=7000))):
        if index == 8:
            thread.start()
        if index >= 8:
            times.append(time.perf_counter())
            if not thread.is_alive():
                break
    thread.join()
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto", help="pdspec's; transformers runs in both float32 and bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    peers = {f"transformers, {name}": Transformers(getattr(torch, name)) for name in ("float32", "bfloat16")}
    command = [*servers.PDSPEC, "up", "--model", SMOLVLM, "--dtype", args.dtype, "--speculative-algorithm", "NONE"]
    runs = defaultdict(list)
    with servers.start(command, says="curl ") as server:
        client = Client(server.url)
        for round in range(1 + args.rounds):  # the first warms up
            file = saved(drawn("circle", (200, 20 * round, 0)), "JPEG")
            runs["pdspec"].append(ask(client, file, _QUESTIONS[0]))
            runs["pdspec, a second question"].append(ask(client, file, _QUESTIONS[1]))
            for name, peer in peers.items():
                runs[name].append(peer.ask(file, _QUESTIONS[0]))

        photograph = question(saved(noise(*_PHOTOGRAPH), "JPEG"), _QUESTIONS[0], tokens=2)
        for name, work in (
            ("alone", lambda: time.sleep(5)),
            ("beside a photograph", lambda: client.ok(_CHAT, photograph)),
        ):
            gaps = gaps_beside(client, work)
            print(
                f"A stream {name}: median gap {1e3 * statistics.median(gaps):.0f} ms, longest {1e3 * max(gaps):.0f} ms"
            )

    first = {name: statistics.median(times[1] - times[0] for times in own[1:]) for name, own in runs.items()}
    decode = {
        name: statistics.median((len(times) - 2) / (times[-1] - times[1]) for times in own[1:])
        for name, own in runs.items()
    }
    for name in runs:
        print(f"{name}: first token after {first[name]:.2f} s, then {decode[name]:.1f} tokens a second")

    new = first["pdspec"] / min(first[name] for name in peers)
    second = first["pdspec, a second question"] / first["pdspec"]
    speed = decode["pdspec"] / max(decode[name] for name in peers)
    print(f"A new picture's first token takes {new:.2f} of transformers' best time; the target is at most 1")
    print(f"A second question's takes {second:.3f} of that; the target is at most 0.2")
    print(f"Decode is {speed:.2f} times transformers' best; the target is at least 2")
    return 0 if new <= 1 and second <= 0.2 and speed >= 2 else 1


if __name__ == "__main__":
    sys.exit(main())
