"""Has the target respond to the prompts, and keeps its hidden states on disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from pdspec.core.config import EngineConfig
from pdspec.core.request import Request
from pdspec.core.worker import TextAssets
from pdspec.device.batch import ForwardBatch
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.scheduling.sequence import Sequence

_STORED_NAMES = ("tokens", "features", "hidden")  # of the fields of Response, in a file


class Response(NamedTuple):
    tokens: Tensor  # [n]: the prompt, then the response
    aux_hidden_states: Tensor  # [n - 1, auxiliary layers * hidden_size]
    hidden: Tensor  # [response tokens - 1, hidden_size]: the target's last hidden states

    @property
    def prompt_len(self) -> int:
        return len(self.aux_hidden_states) - len(self.hidden)


class ResponseStore:
    """One file for each response, so that memory does not grow with the data and an interrupt loses little."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, index: int) -> bool:
        return self._path(index).exists()

    def write(self, index: int, response: Response) -> None:
        partial = self._path(index).with_suffix(".partial")
        tensors = {name: tensor.contiguous() for name, tensor in zip(_STORED_NAMES, response, strict=True)}
        partial.write_bytes(save(tensors))
        partial.replace(self._path(index))

    def read(self, index: int) -> Response:
        with safe_open(self._path(index), "pt") as file:
            return Response(*(file.get_tensor(name) for name in _STORED_NAMES))

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"


def write_responses(
    config: EngineConfig,
    text: TextAssets,
    aux_layers: tuple[int, ...],
    requests: Iterable[tuple[int, Request]],
    store: ResponseStore,
) -> Iterable[int]:
    """Yields the length of each response once it is stored."""
    loaded = load(config, aux_layers)
    engine = build_engine(config, text, loaded)
    page_size = config.scheduler.page_size
    hidden_size = loaded.target.config.hidden_size
    # Each token's last hidden state, then its auxiliary ones. They are kept by slot, like the KV,
    # so that a prefix from the cache has them too. bf16 has the range that they need.
    by_page = torch.empty(len(loaded.pool), page_size, (1 + len(aux_layers)) * hidden_size, dtype=torch.bfloat16)
    by_slot = by_page.flatten(0, 1)
    lengths = []

    def observe(batch: ForwardBatch, outputs: tuple[Tensor, ...]) -> None:
        by_slot[batch.slots.cpu()] = torch.cat(outputs, 1).to("cpu", torch.bfloat16)

    def keep(sequence: Sequence) -> None:
        num_computed = len(sequence.tokens) - 1
        prompt_len = sequence.request.prompt_len
        outputs = by_page[sequence.pages].flatten(0, 1)[:num_computed]
        response = Response(
            tokens=torch.tensor(sequence.tokens),
            aux_hidden_states=outputs[:, hidden_size:],
            hidden=outputs[prompt_len:, :hidden_size],
        )
        store.write(int(sequence.id), response)
        lengths.append(len(sequence.tokens) - prompt_len)

    loaded.step.observer = observe
    engine.on_finished = keep
    named = ((str(index), request) for index, request in requests)
    for _ in offline.generate(engine, named, config.scheduler.max_running):
        yield from lengths
        lengths.clear()
