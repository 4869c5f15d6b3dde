"""Reads a block drafter's config, in any of three layouts. docs/speculation.md lists them."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows

LARGEST_BLOCK = 63  # its mask is one signed word

# The makers' layouts have no reduced vocabulary. So train-draft lists its tokens in a section that they do not read.
_OWN_SECTION = "pdspec"
_FORMAT = 1


@dataclass(frozen=True, slots=True)
class BlockConfig:
    layers: ModelConfig
    layout: str  # for people
    causal: tuple[bool, ...]  # for each layer, whether a row of the block sees only those before it
    block_size: int
    mask_token: int
    aux_layers: tuple[int, ...]  # it joins the residuals that enter these layers of the target, in this order
    from_anchor: bool  # whether each row predicts the next token. If not, each mask predicts its own
    own_embedding: bool
    own_vocab: int | None  # the size of its own LM head; None uses the target's
    offsets: bool  # whether d2t maps its tokens to the target's
    embedding_scale: float
    logit_scale: float
    softcap: float  # or 0

    IDENTITY: ClassVar[tuple[str, ...]] = (
        "layers",
        "causal",
        "block_size",
        "mask_token",
        "aux_layers",
        "from_anchor",
        "own_embedding",
        "own_vocab",
        "offsets",
        "embedding_scale",
        "logit_scale",
        "softcap",
    )

    @property
    def first_row(self) -> int:
        """Of a block, the first that predicts a draft token."""
        return 0 if self.from_anchor else 1

    @property
    def depth(self) -> int:
        return self.block_size - self.first_row


def is_block_draft(raw: Mapping[str, Any], names: Set[str]) -> bool:
    """By a norm outside the layers, which no EAGLE head has. The config marks one that lacks it, or has no tensors."""
    if "hidden_norm.weight" in names:
        return True
    options = read_options(raw).raw
    is_eagle3 = any(".hidden_norm." in name for name in names)
    return "block_size" in options and "mask_token_id" in options and not is_eagle3


def has_dspark_heads(raw: Mapping[str, Any], names: Set[str]) -> bool:
    options = read_options(raw)
    in_config = options.get("markov_rank") or options.get("enable_confidence_head")
    return bool(in_config) or has_module(names, "markov_head") or has_module(names, "confidence_head")


def read_options(raw: Mapping[str, Any]) -> ConfigReader:
    """The keys that are not the layers'. z-lab keeps some of them in a section."""
    return ConfigReader(dict(raw) | ConfigReader(raw).section("dflash_config"))


def parse_block(options: ConfigReader, names: Set[str], target: ModelConfig, is_dspark: bool) -> BlockConfig:
    """`names` is empty for dummy weights. The caller reads its own options, and then calls `options.finish`."""
    nested = options.section("transformer_layer_config")
    if nested:
        layout = "speculators"
        from_anchor = is_dspark or options.get("speculators_model_type") == "dspark"
    else:
        layout = "z-lab" if "dflash_config" in options.raw else "DeepSpec"
        from_anchor = is_dspark or layout == "DeepSpec"
    from_anchor = options.flag("sample_from_anchor", from_anchor)
    block_size = options.size("block_size", least=1 if from_anchor else 2)
    if block_size > LARGEST_BLOCK:
        raise ConfigError(f"the draft's block_size is {block_size}, but must be at most {LARGEST_BLOCK}")

    layers, causal = _parse_layers(options, nested, block_size)
    _require("vocab_size", layers.vocab_size, target.vocab_size)
    _require("target_hidden_size", options.size("target_hidden_size", layers.hidden_size), target.hidden_size)
    _require("num_target_layers", options.size("num_target_layers", target.layers), target.layers)
    mask_token = options.size("mask_token_id", least=0)
    if mask_token >= target.vocab_size:
        raise ConfigError(f"the draft's mask_token_id is {mask_token}, but the target has {target.vocab_size} tokens")

    vocab_size = options.size("draft_vocab_size", target.vocab_size)
    if vocab_size > target.vocab_size:
        raise ConfigError(
            f"the draft's draft_vocab_size is {vocab_size}, but the target has {target.vocab_size} tokens"
        )
    is_reduced = vocab_size < target.vocab_size
    # DeepSpec's have both, and so one that lacks either is refused.
    has_both = layout == "DeepSpec" or layers.hidden_size != target.hidden_size
    return BlockConfig(
        layers=layers,
        layout=layout,
        causal=causal,
        block_size=block_size,
        mask_token=mask_token,
        aux_layers=_parse_aux_layers(options, bool(nested), len(causal), target.layers),
        from_anchor=from_anchor,
        own_embedding=has_both or has_module(names, "embed_tokens"),
        own_vocab=vocab_size if has_both or is_reduced or has_module(names, "lm_head") else None,
        offsets=is_reduced or "d2t" in names,
        embedding_scale=options.number("input_embedding_scale", 1),
        logit_scale=options.number("output_multiplier", 1),
        softcap=options.number("final_logit_softcapping") if options.get("final_logit_softcapping") else 0.0,
    )


def has_module(names: Set[str], module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in names)


def token_map_settings(ids: list[int]) -> dict[str, Any]:
    """For config.json."""
    return {_OWN_SECTION: {"format": _FORMAT, "token_map": ids}}


def parse_token_map(options: ConfigReader) -> list[int] | None:
    """The tokens that train-draft trained the draft on."""
    section = options.section(_OWN_SECTION)
    if not section:
        return None
    if section.get("format") != _FORMAT:
        raise ConfigError(f"the draft's {_OWN_SECTION}.format is {section.get('format')}; this release reads {_FORMAT}")
    ids = section.get("token_map")
    if not _is_list_of_integers(ids):
        raise ConfigError(f"the draft's {_OWN_SECTION}.token_map must be a list of token ids")
    return list(section["token_map"])


def _parse_layers(
    options: ConfigReader, nested: Mapping[str, Any], block_size: int
) -> tuple[ModelConfig, tuple[bool, ...]]:
    """They are Qwen3's, whatever the target and the model_type."""
    raw = {name: value for name, value in (nested or options.raw).items() if name != "is_causal"}
    config = ConfigReader(raw | {"model_type": "qwen3"}, {"head_dim": 128} if raw.get("model_type") == "qwen3" else {})
    config.require("hidden_act", "silu")
    config.ignore("use_sliding_window")
    sliding = read_layer_types(config) or [False] * config.size("num_hidden_layers")
    sliding_is_causal = not options.flag(
        "sliding_window_non_causal", options.get("speculators_model_type") == "dflash2"
    )
    causal = tuple(options.flag("is_causal", slides and sliding_is_causal) for slides in sliding)

    # A window of ours ends at the last key that a row sees. These match each layout's for a block's first row.
    before_anchor = 0 if nested else -1
    windows = [
        window and window + before_anchor + (1 if is_causal else block_size)
        for window, is_causal in zip(read_windows(config, sliding), causal, strict=True)
    ]
    bias = config.flag("attention_bias")
    layers = ModelConfig.read(config, windows, qkv_bias=bias, output_bias=bias, qk_norm=True)
    if nested:
        config.finish()
    else:
        options.ignore(*raw.keys() - set(config.unread()))
    return layers, causal


def _parse_aux_layers(options: ConfigReader, is_speculators: bool, layers: int, target_layers: int) -> tuple[int, ...]:
    """speculators names the layers that the hidden states enter. The makers name those that they leave."""
    name = "aux_hidden_state_layer_ids" if is_speculators else "target_layer_ids"
    shift = 0 if is_speculators else 1
    ids = options.get(name, _default_layer_ids(layers, target_layers) if "dflash_config" in options.raw else None)
    if not _is_list_of_integers(ids):
        raise ConfigError(f"the draft's {name} must be a list of layer numbers, not {ids}")
    if not all(0 <= index + shift <= target_layers for index in ids):
        raise ConfigError(
            f"the draft's {name} is {ids}, but the target has {target_layers} layers, "
            f"so each must be from {-shift} to {target_layers - shift}"
        )
    return tuple(index + shift for index in ids)


def _default_layer_ids(layers: int, target_layers: int) -> list[int]:
    """z-lab's first checkpoints list none. They read one for each draft layer, evenly from 1 to the third from last."""
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def _is_list_of_integers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _require(name: str, draft: int, target: int) -> None:
    if draft != target:
        raise ConfigError(f"the draft's {name} is {draft}, but the target's is {target}")
