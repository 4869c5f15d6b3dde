"""Works out an EAGLE checkpoint's dialect from its tensors and its config. docs/speculation.md lists them."""

import dataclasses
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig, parse_config

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, slots=True)
class HeadConfig:
    layer: ModelConfig
    dialect: str = field(repr=False)
    prefix: str = field(repr=False)  # of the layer's tensors
    own_embedding: bool
    fc_bias: bool = False
    # The rest is for EAGLE-3, whose features are the residual stream entering the target's layers `taps`.
    taps: tuple[int, ...] = ()
    own_vocab: int | None = None  # the rows of its own output head; None uses the target's
    norm_joined: bool = False
    norm_each: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def features(self) -> str:
        if not self.taps:
            return "the last hidden state, after the final norm"
        return f"the residual stream entering layers {', '.join(map(str, self.taps))}"


def detect_algorithm(names: Set[str]) -> str:
    """By the tensors, since `architectures` is often wrong."""
    if "fc.weight" not in names and not any(name.startswith("midlayer.") for name in names):
        return "STANDALONE"
    third = any(name.startswith("midlayer.") or name.endswith("hidden_norm.weight") for name in names)
    return "EAGLE3" if third else "EAGLE"


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def parse_head(raw: dict[str, Any], names: Set[str], algorithm: str, target: ModelConfig) -> HeadConfig:
    """`names` is empty for dummy weights."""
    nested = raw.get("transformer_layer_config")
    prefix = "midlayer" if any(name.startswith("midlayer.") for name in names) else "layers.0"
    layer = _parse_layer(nested or raw, bool(nested), f"{prefix}.self_attn.q_proj.bias" in names, target)
    own_embedding = "embed_tokens.weight" in names or (not names and layer.width != target.width)
    _require("vocab_size", layer.vocab_size, target.vocab_size)
    _require("target_hidden_size", raw.get("target_hidden_size") or target.width, target.width)
    if algorithm == "EAGLE":
        _require("hidden_size", layer.width, target.width)
        return HeadConfig(layer, "EAGLE-1/2", prefix, own_embedding, fc_bias="fc.bias" in names)

    own_vocab = raw.get("draft_vocab_size") or (target.vocab_size if "lm_head.weight" in names else None)
    if own_vocab is not None and (type(own_vocab) is not int or not 0 < own_vocab <= target.vocab_size):
        raise ConfigError(f"the draft's draft_vocab_size is {own_vocab}, but the target has {target.vocab_size} tokens")
    if not own_embedding or not own_vocab:
        _require("hidden_size", layer.width, target.width, ", and the draft borrows its embed_tokens or lm_head")
    options = (raw.get("eagle_config") or {}) | raw
    return HeadConfig(
        layer,
        f"EAGLE-3, {'speculators' if nested else 'SpecForge'} layout",
        prefix,
        own_embedding,
        taps=_parse_taps(raw, target.layers),
        own_vocab=own_vocab,
        norm_joined="input_norm.weight" in names or bool(options.get("norm_before_fc")),
        norm_each="fc_norm.0.weight" in names or bool(options.get("fc_norm")),
        norm_before_residual=bool(options.get("norm_before_residual", bool(nested))),
        norm_output=bool(options.get("norm_output")),
    )


def _parse_layer(raw: dict[str, Any], nested: bool, qkv_bias: bool, target: ModelConfig) -> ModelConfig:
    if raw.get("num_hidden_layers", 1) != 1 and not nested:
        raise ConfigError(f"the draft's num_hidden_layers is {raw['num_hidden_layers']}, but an EAGLE head has 1")
    # Only the speculators layout has Qwen3 layers; other heads are Llama layers whatever their target.
    family = "qwen3" if nested and raw.get("model_type") == "qwen3" else "llama"
    fixed = {"model_type": family, "architectures": None, "num_hidden_layers": 1, "use_sliding_window": False}
    layer = parse_config({"vocab_size": target.vocab_size} | raw | fixed)
    return dataclasses.replace(layer, qkv_bias=layer.qkv_bias or qkv_bias)


def _parse_taps(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    entering, leaving = raw.get(LAYER_IDS), (raw.get("eagle_config") or {}).get(LAYER_IDS)
    for ids in (entering, leaving):
        if ids is not None and not (isinstance(ids, list) and len(ids) == 3 and all(type(i) is int for i in ids)):
            raise ConfigError(f"the draft's {LAYER_IDS} must be three layer numbers, not {ids}")
    choices = {tuple(sorted(i + shift for i in ids)) for ids, shift in ((entering, 0), (leaving, 1)) if ids}
    if len(choices) > 1:
        raise ConfigError(
            f"the draft's {LAYER_IDS} is {entering} (entering), but {leaving} (leaving) in eagle_config; "
            "the first must be one more than the second"
        )
    taps = choices.pop() if choices else default_taps(layers)
    if not 0 <= taps[0] < taps[1] < taps[2] <= layers:
        raise ConfigError(
            f"the draft's {LAYER_IDS} {'is' if entering or leaving else 'defaults to'} {list(taps)}, "
            f"which is not three different layers of the target's {layers}"
        )
    return taps


def _require(name: str, draft: int, target: int, why: str = "") -> None:
    if draft != target:
        raise ConfigError(f"the draft's {name} is {draft}, but the target's is {target}{why}")
