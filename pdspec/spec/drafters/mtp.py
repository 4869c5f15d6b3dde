"""A model's own multi-token prediction (MTP) layer as its draft, from its checkpoint or from a separate one.

The family says where the tensors are (layers/mtp_layout.py), and builds the decoder layer. Every depth runs that one.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pdspec.cache.caches import Caches
from pdspec.core.config import MTP
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig
from pdspec.device.batch import ForwardBatch
from pdspec.layers.base import StoredNames
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.mtp_layout import MtpLayout
from pdspec.layers.norm import Residual, RMSNorm
from pdspec.models.registry import families, parse_config
from pdspec.spec.drafter import DraftFiles
from pdspec.spec.head_drafter import Head, HeadDraft
from pdspec.spec.registry import register_draft
from pdspec.spec.token_map import read_token_map

_EXPORTED = "NextN"  # SGLang's export adds this to the architecture's name, and renumbers the layer as 0
_REMEDY = "use --speculative-algorithm NGRAM, or give a draft with --speculative-draft-model-path"


class MtpHead(Head):
    """Its modules keep the checkpoint's names, since a weight format may choose a module's scheme by its name."""

    reads_images = True

    def __init__(self, config: ModelConfig, layout: MtpLayout, prefix: str, target: CausalLM) -> None:
        super().__init__(target)
        self._config = config
        self._layout = layout
        self._prefix = prefix
        size = config.hidden_size

        def norm() -> RMSNorm:
            return RMSNorm(size, config.eps, layout.norm_offset)

        # First, since the other modules may be its children.
        self._layer = self._attach(f"{prefix}.{layout.decoder_layer}".rstrip("."), target.build_mtp_layer(config))
        self._embedding_norm = self._attach(f"{prefix}.{layout.embedding_norm}", norm())
        self._hidden_norm = self._attach(f"{prefix}.{layout.hidden_norm}", norm())
        self._projection = self._attach(f"{prefix}.{layout.projection}", ReplicatedLinear(2 * size, size))
        self._final_norm = self._attach(f"{prefix}.{layout.final_norm}", norm())

    def adapt(self, checkpoint: StoredNames) -> None:
        """Drops all but the layer, so that none of the target is read or hashed again."""
        copies = tuple(f"{self._prefix}.{module}." for module in self._layout.copies)

        def keep(name: str) -> str | None:
            is_own = name.startswith(f"{self._prefix}.") and not name.startswith(copies)
            return name if is_own else None

        checkpoint.rename(keep)
        self._target.module.adapt_layers(self, self._config, checkpoint)

    def extend(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[Tensor]:
        return self.decode(batch, target_states[0], caches=caches)

    def extend_kv(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[()]:
        self._layer.module.store(self._project(batch, target_states[0]), caches.layer(0, batch))
        return ()

    def decode(self, batch: ForwardBatch, parent_hidden: Tensor, *, caches: Caches) -> tuple[Tensor]:
        residual = Residual(self._project(batch, parent_hidden), self.kernels)
        self._layer.module(residual, caches.layer(0, batch))
        if self._layout.reads_normed:
            return (residual.normed(self._final_norm.module),)
        return (residual.value(),)

    def logits(self, hidden: Tensor) -> Tensor:
        if not self._layout.reads_normed:
            hidden = self._final_norm.module(hidden)
        return self.output(hidden)

    def _project(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        """Some engines zero the embedding at position 0. Here it is that of token 1, as real as any other."""
        embeddings = self.embedding(batch.tokens) if batch.embeddings is None else batch.embeddings
        parts = [self._embedding_norm.module(embeddings), self._hidden_norm.module(hidden)]
        if self._layout.hidden_first:
            parts.reverse()
        return self._projection.module(self.kernels.join(*parts))


@register_draft
class MtpDraft(HeadDraft):
    algorithms = (MTP,)

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        super().__init__(files, algorithm)
        settings = files.settings
        target = files.target
        layout = target.mtp
        if not layout:
            raise ConfigError(f"a {target.config.model_type} model has no MTP layer; {_REMEDY}")
        stored = _read_config(files.raw, target)
        prefix = _require_prefix(files, layout, stored.layers)

        self.config = _one_layer(stored)
        self.network = MtpHead(self.config, layout, prefix, target)
        self.identity = (MTP, self.config)
        if settings.token_map:
            token_map = read_token_map(settings.token_map, settings.source)
            self.network.reduce_vocabulary(token_map)
            self.identity += (json.dumps(token_map.tolist()),)
            self.maps_tokens = True

        self.dialect = f"an MTP layer, {prefix}"
        self.reads = f"the last hidden state, {'after' if layout.reads_normed else 'before'} the final norm"
        self._state_needs(settings.tree, () if layout.reads_normed else (target.config.layers,))

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        """A checkpoint that also holds a whole model is a standalone draft, unless the flag asks for a head."""
        family = _family(files.raw)
        if not family or not family.mtp:
            return None
        layers = family.text_config(files.raw).get("num_hidden_layers")
        if not isinstance(layers, int):
            return None
        asks_for_head = files.settings.algorithm in (MTP, "EAGLE")
        if not files.names:
            is_target = layers == files.target.config.layers and family.mtp.is_expected_by(files.raw)
            return MTP if _is_exported(files.raw) or (asks_for_head and is_target) else None

        prefix = family.mtp.find(files.names, layers, 0, files.target.config.layers)
        if not prefix:
            return None
        has_model = any(".self_attn." in name and not name.startswith(f"{prefix}.") for name in files.names)
        return MTP if asks_for_head or not has_model else None


def _family(raw: Mapping[str, Any]) -> type[CausalLM] | None:
    return families().get(str(raw.get("model_type")))


def _is_exported(raw: Mapping[str, Any]) -> bool:
    return _EXPORTED in str(raw.get("architectures"))


def _read_config(raw: Mapping[str, Any], target: CausalLM) -> ModelConfig:
    """Refuses that of a layer for another target."""
    if _family(raw) is not type(target):
        raise ConfigError(
            f"the draft's model_type is {raw.get('model_type')}, but the target's is {target.config.model_type}"
        )
    config = parse_config({**raw, "architectures": None})
    for name in ("hidden_size", "vocab_size"):
        own = getattr(config, name)
        targets = getattr(target.config, name)
        if own != targets:
            raise ConfigError(f"the draft's {name} is {own}, but the target's is {targets}")
    return config


def _require_prefix(files: DraftFiles, layout: MtpLayout, layers: int) -> str:
    usual = layout.prefix.format(layers=0 if _is_exported(files.raw) else layers)
    if files.names:
        found = layout.find(files.names, layers, 0, files.target.config.layers)
        lack = f"it lacks the tensor {usual}.{layout.projection}.weight"
    else:
        found = usual if layout.is_expected_by(files.raw) else None
        lack = f"its config.json has no {layout.count_keys[0]}"
    if not found:
        raise ConfigError(f"{files.settings.source.path} has no MTP layer: {lack}; {_REMEDY}")
    return found


def _one_layer(config: ModelConfig) -> ModelConfig:
    """With full attention, and with experts if any layer has them."""
    moe = config.moe and dataclasses.replace(config.moe, dense_layers=())
    return dataclasses.replace(config, windows=(0,), moe=moe, delta_net=None)
