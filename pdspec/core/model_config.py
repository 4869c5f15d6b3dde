"""Reads config.json for the supported families, and refuses what they would silently get wrong."""

from dataclasses import dataclass
from typing import Any

from pdspec.core.errors import ConfigError

DTYPES = ("bfloat16", "float16", "float32")

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor",),
}
_LARGEST_HEAD = 512


@dataclass(frozen=True, slots=True)
class RopeConfig:
    kind: str
    theta: float
    factor: float = 1.0
    original_length: int = 0
    # Wavelengths that fit fewer than `slow_turns` times into the original length are stretched by `factor`, those that
    # fit more than `fast_turns` times are kept, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float | None = None


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The effective config: two checkpoints with equal weights and equal values here compute the same."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    eps: float
    rope: RopeConfig
    max_positions: int
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _check_supported(raw)
    width, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads = _size(raw, "num_key_value_heads", heads)
    head_dim = _size(raw, "head_dim", 128 if family == "qwen3" else width // heads)
    if heads % kv_heads:
        raise ConfigError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2 or head_dim > _LARGEST_HEAD:
        raise ConfigError(f"head_dim is {head_dim}, but must be even and at most {_LARGEST_HEAD}")
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    positions = _size(raw, "max_position_embeddings", 2048)
    rope = _parse_rope(raw, positions)
    if rope.kind == "yarn":
        positions = max(positions, int(rope.original_length * rope.factor))
    return ModelConfig(
        vocab_size=_size(raw, "vocab_size"),
        width=width,
        mlp_width=_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_parse_windows(raw, family),
        eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        max_positions=positions,
        tied_head=bool(raw.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
    )


def resolve_dtype(raw: dict[str, Any], requested: str) -> str:
    dtype = str(raw.get("dtype") or raw.get("torch_dtype") or "float32") if requested == "auto" else requested
    if dtype not in DTYPES:
        raise ConfigError(f"the dtype {dtype} is not supported; give --dtype as one of {', '.join(DTYPES)}")
    return dtype


def _check_supported(raw: dict[str, Any]) -> str:
    family = str(raw.get("model_type"))
    architectures = raw.get("architectures") or []
    supported = [f"{name}ForCausalLM" for name in _FAMILIES.values()]
    if family not in _FAMILIES or any(name not in supported for name in architectures):
        found = ", ".join(map(str, architectures)) or "unnamed"
        raise ConfigError(
            f"the architecture {found} (model_type {family}) is not supported; these are: {', '.join(supported)}"
        )
    if raw.get("quantization_config"):
        raise ConfigError("quantization_config is not supported; use a 16-bit or 32-bit checkpoint")
    for option, only in (("hidden_act", "silu"), ("partial_rotary_factor", 1), ("rope_interleaved", False)):
        if raw.get(option) not in (None, only):
            raise ConfigError(f"{option} {raw[option]!r} is not supported, only {only!r}")
    return family


def _size(raw: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if raw.get(name) is None else raw[name]
    if type(value) is not int or value < 1:
        raise ConfigError(f"config.json: {name} must be a positive integer, not {value!r}")
    return value


def _parse_windows(raw: dict[str, Any], family: str) -> tuple[int, ...]:
    layers = range(_size(raw, "num_hidden_layers"))
    window = int(raw.get("sliding_window", 4096) or 0)
    if family == "mistral":
        return tuple(window for _ in layers)
    if family == "llama" or not raw.get("use_sliding_window"):
        return tuple(0 for _ in layers)
    if kinds := raw.get("layer_types"):
        return tuple(window if kinds[layer] == "sliding_attention" else 0 for layer in layers)
    return tuple(window if layer >= raw.get("max_window_layers", 28) else 0 for layer in layers)


def _parse_rope(raw: dict[str, Any], positions: int) -> RopeConfig:
    rope = {k: v for k, v in (raw.get("rope_scaling") or raw.get("rope_parameters") or {}).items() if v is not None}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_FIELDS:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; these are: {', '.join(_ROPE_FIELDS)}")
    for name in _ROPE_FIELDS[kind]:
        if name not in rope:
            raise ConfigError(f"config.json: the RoPE scaling {kind!r} needs {name}")
    for option, only in (("mscale", None), ("mscale_all_dim", None), ("truncate", True), ("partial_rotary_factor", 1)):
        if rope.get(option, only) != only:
            raise ConfigError(f"the RoPE option {option} {rope[option]!r} is not supported")
    theta = rope.get("rope_theta") or raw.get("rope_theta") or (raw.get("rope_parameters") or {}).get("rope_theta")
    if kind in ("default", "linear"):
        return RopeConfig(kind, float(theta or 10000), float(rope["factor"]) if kind == "linear" else 1.0)
    return RopeConfig(
        kind,
        float(theta or 10000),
        factor=float(rope["factor"]),
        original_length=int(rope.get("original_max_position_embeddings", positions)),
        slow_turns=float(rope["low_freq_factor"] if kind == "llama3" else rope.get("beta_slow", 1)),
        fast_turns=float(rope["high_freq_factor"] if kind == "llama3" else rope.get("beta_fast", 32)),
        attention_factor=rope.get("attention_factor"),
    )
