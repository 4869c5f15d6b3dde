"""Finds out what a draft checkpoint is, checks that it fits the target, and makes its drafter."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdspec.core.config import DraftConfig, ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig, parse_config
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Kernels, KvCache
from pdspec.layers.causal_lm import Decoder
from pdspec.loader import hub
from pdspec.loader.checkpoint import digest, load_pickle, open_weights
from pdspec.spec.drafters.eagle.config import HeadConfig, detect_algorithm, parse_head
from pdspec.spec.drafters.eagle.drafter import EagleDrafter
from pdspec.spec.drafters.eagle.heads import Eagle, Eagle3, Head
from pdspec.spec.drafters.standalone import StandaloneDrafter
from pdspec.spec.tree_drafter import ModelDrafter

log = logging.getLogger(__name__)

_VOCAB_PADDING = 1024  # vocabulary sizes that differ by more than this are not one vocabulary


@dataclass(frozen=True)
class Draft:
    algorithm: str
    config: ModelConfig
    head: HeadConfig | None  # None for a standalone model
    digest: str
    context_length: int
    drafter: Callable[[list[Tensor], Seats, Kernels], ModelDrafter]  # given its parts of the pool


class DraftCheckpoint:
    def __init__(self, config: DraftConfig, target: ModelConfig, dtype: torch.dtype) -> None:
        raw = hub.read_config(config.source)
        self._config = config
        self._weights = open_weights(config.source, dtype)
        self._algorithm = _choose_algorithm(config, raw, self._weights.names)
        if config.token_map and self._algorithm != "EAGLE":
            log.info("No effect, as it is for EAGLE-1 and 2 heads: --speculative-token-map")
        self.head = None
        if self._algorithm != "STANDALONE":
            self.head = parse_head(raw, self._weights.names, self._algorithm, target)
        self.network = self.head.layer if self.head else parse_config(raw)
        if abs(self.network.vocab_size - target.vocab_size) > _VOCAB_PADDING:
            raise ConfigError(
                f"the draft's vocab_size is {self.network.vocab_size}, but the target's is {target.vocab_size}"
            )
        self._ids = None
        if config.token_map and self._algorithm == "EAGLE":
            self._ids = _read_token_map(config.token_map, config.source)

    @property
    def logit_columns(self) -> int:
        if self._ids is not None:
            return len(self._ids)
        return (self.head and self.head.own_vocab) or self.network.vocab_size

    @property
    def maps_tokens(self) -> bool:
        """Whether a table gives the target's token for each column."""
        return self._ids is not None or "d2t" in self._weights.names or self.logit_columns < self.network.vocab_size

    def load(self, target: Decoder, kernels: Kernels, positions: int) -> Draft:
        if self.head:
            return self._load_head(self.head, target, kernels, positions)
        network = Decoder(self.network, self._weights, kernels, positions)

        def drafter(parts: list[Tensor], seats: Seats, kernels: Kernels) -> ModelDrafter:
            kv = KvCache(parts[0], seats.page_table)
            return StandaloneDrafter(network, kv, target.config.vocab_size, self._config.tree, seats, kernels)

        return Draft(self._algorithm, self.network, None, network.digest, self.network.max_positions, drafter)

    def _load_head(self, config: HeadConfig, target: Decoder, kernels: Kernels, positions: int) -> Draft:
        head: Head
        ids = self._ids
        shape = self._config.tree
        if config.taps:
            head = Eagle3(config, self._weights, kernels, target, positions)
        else:
            head = Eagle(config, self._weights, kernels, target, positions, ids)
        if head.output.outputs < shape.topk:
            raise ConfigError(
                f"--speculative-eagle-topk is {shape.topk}, but the draft has {head.output.outputs} tokens"
            )
        log.info("The draft is %s, reading %s", config.dialect, config.features)

        def drafter(parts: list[Tensor], seats: Seats, kernels: Kernels) -> ModelDrafter:
            return EagleDrafter(head, KvCache(parts[0], seats.page_table), parts[1][:, 0], shape, seats, kernels)

        contents = self._weights.finish(kernels.group) + ("" if ids is None else digest(ids))
        return Draft(self._algorithm, config.layer, config, contents, positions, drafter)


def _choose_algorithm(config: DraftConfig, raw: dict[str, Any], names: set[str]) -> str:
    if config.source.dummy:
        third = "draft_vocab_size" in raw or "transformer_layer_config" in raw
        return config.algorithm or ("EAGLE3" if third else "STANDALONE")
    found, asked = detect_algorithm(names), config.algorithm
    if asked and (asked == "STANDALONE") != (found == "STANDALONE"):
        raise ConfigError(f"--speculative-algorithm is {asked}, but the tensors of {config.source.path} are {found}'s")
    if asked and asked != found:
        log.info("Speculating with %s rather than %s, as that is what the draft's tensors are", found, asked)
    return found


def _read_token_map(path: str, draft: ModelSource) -> Tensor:
    """A list of ids, as JSON or saved by torch: a file, or OWNER/REPOSITORY/FILE on the hub."""
    file = Path(path).expanduser()
    if not file.exists() and path.count("/") == 2 and not path.startswith((".", "/", "~")):
        repository, name = path.rsplit("/", 1)
        file = hub.fetch(ModelSource(repository, None, draft.download_dir), (name,)) / name
    try:
        ids = torch.as_tensor(json.loads(file.read_bytes()) if file.suffix == ".json" else load_pickle(file))
    except (ConfigError, OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"--speculative-token-map {path}: {error}") from error
    if ids.ndim != 1 or not len(ids) or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ConfigError(f"--speculative-token-map {path} must hold one list of token ids")
    return ids.long().contiguous()
