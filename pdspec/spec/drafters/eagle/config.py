"""Works out an EAGLE checkpoint's dialect from its tensors and its config. docs/speculation.md lists them."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.models.qwen2 import read_qwen_windows

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

# The two ways in which checkpoints name a norm on each auxiliary hidden state.
_FC_NORMS = ("fc_norm.0", "fc_norm.1", "fc_norm.2")
_AUX_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")

# A head's own options, which most dialects keep beside those of its layer.
_HEAD_KEYS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")


@dataclass(frozen=True, slots=True)
class HeadConfig:
    layer: ModelConfig
    dialect: str
    layer_name: str  # in the checkpoint
    own_embedding: bool
    own_vocab: int | None  # the size of its own LM head; None uses the target's
    fc_bias: bool
    # The rest is for EAGLE-3, which reads the residual that enters each of the target's `aux_layers`.
    aux_layers: tuple[int, ...] = ()
    offsets: bool = False  # whether d2t maps its tokens to the target's
    norm_joined: bool = False
    aux_norms: tuple[str, ...] = ()  # the names of a norm on each auxiliary hidden state
    norm_before_residual: bool = False
    norm_output: bool = False

    IDENTITY: ClassVar[tuple[str, ...]] = (
        "layer",
        "own_embedding",
        "own_vocab",
        "fc_bias",
        "aux_layers",
        "offsets",
        "norm_joined",
        "aux_norms",
        "norm_before_residual",
        "norm_output",
    )

    def describe_inputs(self) -> str:
        if not self.aux_layers:
            return "the last hidden state, after the final norm"
        return f"the residual entering layers {', '.join(map(str, self.aux_layers))}"


def detect_algorithm(raw: Mapping[str, Any], names: Set[str], target: ModelConfig) -> str | None:
    """By the tensors. The config is a last resort."""
    if not names:
        if "block_size" in raw or "dflash_config" in raw or "NextN" in str(raw.get("architectures")):
            return None
        if "draft_vocab_size" in raw or "transformer_layer_config" in raw:
            return "EAGLE3"
        one_layer = raw.get("num_hidden_layers") == 1 and raw.get("hidden_size") == target.hidden_size
        return "EAGLE" if one_layer else None
    if _has_midlayer(names):
        return "EAGLE3"
    if "fc.weight" not in names or "hidden_norm.weight" in names:  # a block drafter has that norm outside its layers
        return None
    return "EAGLE3" if any(name.endswith("hidden_norm.weight") for name in names) else "EAGLE"


def default_aux_layers(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def parse_head(raw: Mapping[str, Any], names: Set[str], algorithm: str, target: ModelConfig) -> HeadConfig:
    """`names` is empty for dummy weights."""
    layer_name = "midlayer" if _has_midlayer(names) else "layers.0"
    layer = _parse_layer(raw, f"{layer_name}.self_attn.q_proj.bias" in names, target)
    _require("vocab_size", layer.vocab_size, target.vocab_size)
    _require("target_hidden_size", raw.get("target_hidden_size") or target.hidden_size, target.hidden_size)

    own_embedding = "embed_tokens.weight" in names or (not names and layer.hidden_size != target.hidden_size)
    own_vocab = target.vocab_size if "lm_head.weight" in names else None
    fc_bias = "fc.bias" in names
    if algorithm == "EAGLE":
        _require("hidden_size", layer.hidden_size, target.hidden_size)
        return HeadConfig(layer, "EAGLE-1/2", layer_name, own_embedding, own_vocab, fc_bias)

    own_vocab = _parse_draft_vocab(raw, names, target) or own_vocab
    if not own_embedding or not own_vocab:
        why = ", and the draft borrows its embed_tokens or lm_head"
        _require("hidden_size", layer.hidden_size, target.hidden_size, why)

    speculators = bool(raw.get("transformer_layer_config"))
    options = ConfigReader(ConfigReader(raw).section("eagle_config") | dict(raw))
    aux_norms: tuple[str, ...] = ()
    if f"{_AUX_NORMS[0]}.weight" in names:
        aux_norms = _AUX_NORMS
    elif f"{_FC_NORMS[0]}.weight" in names or options.get("fc_norm"):
        aux_norms = _FC_NORMS
    return HeadConfig(
        layer,
        f"EAGLE-3, {'speculators' if speculators else 'SpecForge'} layout",
        layer_name,
        own_embedding,
        own_vocab,
        fc_bias,
        aux_layers=_parse_aux_layers(raw, target.layers),
        offsets="d2t" in names or (own_vocab or target.vocab_size) < target.vocab_size,
        norm_joined="input_norm.weight" in names or options.flag("norm_before_fc"),
        aux_norms=aux_norms,
        norm_before_residual=options.flag("norm_before_residual", speculators),
        norm_output=options.flag("norm_output"),
    )


def _has_midlayer(names: Set[str]) -> bool:
    return any(name.startswith("midlayer.") for name in names)


def _parse_layer(raw: Mapping[str, Any], qkv_bias: bool, target: ModelConfig) -> ModelConfig:
    nested = ConfigReader(raw).section("transformer_layer_config")
    if raw.get("num_hidden_layers", 1) != 1 and not nested:
        raise ConfigError(f"the draft's num_hidden_layers is {raw['num_hidden_layers']}, but an EAGLE head has 1")

    # Only the speculators layout has Qwen3 layers. Other heads are Llama layers, whatever their target.
    qwen3 = nested.get("model_type") == "qwen3"
    defaults = {"vocab_size": target.vocab_size, "head_dim": 128} if qwen3 else {"vocab_size": target.vocab_size}
    fixed = {"model_type": "qwen3" if qwen3 else "llama", "num_hidden_layers": 1}
    config = ConfigReader(dict(nested or raw) | fixed, defaults)
    config.require("hidden_act", "silu")
    config.ignore(*_HEAD_KEYS)
    attention_bias = config.flag("attention_bias")
    layer = ModelConfig.read(
        config,
        _parse_window(config),
        qkv_bias=attention_bias or qkv_bias,
        output_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias") and not qwen3,
        qk_norm=qwen3,
    )
    config.finish()
    return layer


def _parse_window(config: ConfigReader) -> list[int]:
    config.ignore("use_sliding_window")
    if sliding := read_layer_types(config):
        return read_windows(config, sliding)
    if "use_sliding_window" in config.raw:
        return read_qwen_windows(config)
    return read_windows(config, [bool(config.get("sliding_window"))])


def _parse_draft_vocab(raw: Mapping[str, Any], names: Set[str], target: ModelConfig) -> int | None:
    """None where the config gives no size, or gives the full size and the head borrows the target's LM head."""
    size = raw.get("draft_vocab_size") or None
    if size is not None and (type(size) is not int or not 0 < size <= target.vocab_size):
        raise ConfigError(f"the draft's draft_vocab_size is {size}, but the target has {target.vocab_size} tokens")
    if names and size == target.vocab_size and "lm_head.weight" not in names:
        return None
    return size


def _parse_aux_layers(raw: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    """At the top level the ids name the layers that the states enter. In eagle_config, those that they leave."""
    entering = raw.get(LAYER_IDS)
    leaving = (raw.get("eagle_config") or {}).get(LAYER_IDS)
    choices = set()
    for ids, shift in ((entering, 0), (leaving, 1)):
        if ids is None:
            continue
        if not isinstance(ids, list) or len(ids) != 3 or any(type(index) is not int for index in ids):
            raise ConfigError(f"the draft's {LAYER_IDS} must be three layer numbers, not {ids}")
        choices.add(tuple(sorted(index + shift for index in ids)))
    if len(choices) > 1:
        raise ConfigError(
            f"the draft's {LAYER_IDS} is {entering} (entering), but {leaving} (leaving) in eagle_config; "
            "the first must be one more than the second"
        )

    aux_layers = choices.pop() if choices else default_aux_layers(layers)
    low, middle, high = aux_layers
    if not 0 <= low < middle < high <= layers:
        raise ConfigError(
            f"the draft's {LAYER_IDS} {'is' if entering or leaving else 'defaults to'} {list(aux_layers)}, "
            f"which is not three different layers of the target's {layers}"
        )
    return aux_layers


def _require(name: str, draft: int, target: int, why: str = "") -> None:
    if draft != target:
        raise ConfigError(f"the draft's {name} is {draft}, but the target's is {target}{why}")
