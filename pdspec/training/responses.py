"""Has the target answer the prompts, and keeps on disk the features that it computes on the way."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from pdspec.core.config import EngineConfig
from pdspec.core.request import Request
from pdspec.core.worker import TextAssets
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.kernels.interface import Rows
from pdspec.scheduling.sequence import Sequence


class Answer(NamedTuple):
    tokens: Tensor  # [n]: the prompt, then the answer
    features: Tensor  # [n - 1, 3 * width]
    hidden: Tensor  # [answer tokens - 1, width]: the target's last hidden state at each answer token but the last

    @property
    def prompt_len(self) -> int:
        return len(self.features) - len(self.hidden)


class AnswerStore:
    """One file for each answer, so that memory does not grow with the data and an interrupt loses little."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, index: int) -> bool:
        return self._path(index).exists()

    def write(self, index: int, answer: Answer) -> None:
        partial = self._path(index).with_suffix(".partial")
        save_file({name: tensor.contiguous() for name, tensor in answer._asdict().items()}, partial)
        partial.replace(self._path(index))

    def read(self, index: int) -> Answer:
        with safe_open(self._path(index), "pt") as file:
            return Answer(*(file.get_tensor(name) for name in Answer._fields))

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"


def write_answers(
    config: EngineConfig,
    text: TextAssets,
    taps: tuple[int, ...],
    requests: Iterable[tuple[int, Request]],
    store: AnswerStore,
) -> Iterable[int]:
    """Yields the length of each answer once it is stored."""
    loaded = load(config, taps)
    engine = build_engine(config, text, loaded)
    size, width = config.scheduler.page_size, loaded.target.config.width
    # By slot, like the KV, so that a prefix from the cache has its features too. bf16 has the range that they need.
    by_slot = torch.empty(len(loaded.pool) * size, 4 * width, dtype=torch.bfloat16)

    def observe(rows: Rows, outputs: tuple[Tensor, ...]) -> None:
        by_slot[rows.slots.cpu()] = torch.cat(outputs, 1).to("cpu", torch.bfloat16)

    lengths = []

    def keep(sequence: Sequence) -> None:
        outputs = by_slot.view(-1, size, 4 * width)[sequence.pages].flatten(0, 1)[: len(sequence.tokens) - 1]
        prompt_len = sequence.request.prompt_len
        store.write(
            int(sequence.id), Answer(torch.tensor(sequence.tokens), outputs[:, width:], outputs[prompt_len:, :width])
        )
        lengths.append(len(sequence.tokens) - prompt_len)

    loaded.step.observer, engine.on_finished = observe, keep
    for _ in offline.generate(
        engine, ((str(index), request) for index, request in requests), config.scheduler.max_running
    ):
        yield from lengths
        lengths.clear()
