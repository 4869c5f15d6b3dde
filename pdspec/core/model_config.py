"""What all decoder families have in config.json. A family with more options adds them in a subclass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.rope_config import RopeConfig, read_rope

DTYPES = ("bfloat16", "float16", "float32")

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

_LARGEST_HEAD = 512


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The effective config: two checkpoints with equal weights and equal values here compute the same."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    eps: float
    rope: RopeConfig
    max_positions: int
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None  # None means head_dim ** -0.5

    IDENTITY: ClassVar[tuple[str, ...]] = (
        "model_type",
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "heads",
        "kv_heads",
        "head_dim",
        "windows",
        "eps",
        "rope",
        "max_positions",
        "tied_head",
        "qkv_bias",
        "output_bias",
        "mlp_bias",
        "qk_norm",
        "attention_scale",
    )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def read(
        cls,
        config: ConfigReader,
        windows: Sequence[int] | None = None,
        rope: RopeConfig | None = None,
        **options: Any,
    ) -> Self:
        """Reads the sizes. The family gives its `options`, and its `windows` and `rope` if they are unusual."""
        hidden_size = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.size("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise ConfigError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
        if head_dim % 2 or head_dim > _LARGEST_HEAD:
            raise ConfigError(f"head_dim is {head_dim}, but must be even and at most {_LARGEST_HEAD}")

        config.require("is_causal", True)
        if windows is None:
            config.per_layer("layer_types", (FULL_ATTENTION,))
            windows = [0] * config.size("num_hidden_layers")

        rope = rope or read_rope(config)
        max_positions = config.size("max_position_embeddings", 2048)
        if rope.kind == "yarn":
            max_positions = max(max_positions, int(rope.original_length * rope.factor))

        # Conversions between families leave these behind.
        config.ignore("max_window_layers")
        if config.get("rms_norm_eps"):
            config.ignore("layer_norm_eps", "layer_norm_epsilon")
        if rope.original_length in (0, config.raw.get("original_max_position_embeddings")):
            config.ignore("original_max_position_embeddings")
        return cls(
            model_type=config.get("model_type"),
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            windows=tuple(windows),
            eps=config.number("rms_norm_eps", 1e-6),
            rope=rope,
            max_positions=max_positions,
            tied_head=config.flag("tie_word_embeddings"),
            **options,
        )


def read_layer_types(config: ConfigReader) -> list[bool] | None:
    """Whether each layer has a sliding window, if config.json lists that."""
    kinds = config.per_layer("layer_types", (FULL_ATTENTION, SLIDING_ATTENTION))
    if kinds is None:
        return None
    return [kind == SLIDING_ATTENTION for kind in kinds]


def read_windows(config: ConfigReader, sliding: Sequence[bool]) -> list[int]:
    """Each layer's window, given which layers slide. A `sliding_window` of null or 0 switches all of them off."""
    config.ignore("sliding_window")
    if not any(sliding) or config.raw.get("sliding_window", True) in (None, 0):
        return [0] * len(sliding)
    window = config.size("sliding_window", 4096)
    return [window if slides else 0 for slides in sliding]


def resolve_dtype(raw: Mapping[str, Any], requested: str) -> str:
    dtype = requested
    if requested == "auto":
        dtype = str(raw.get("dtype") or raw.get("torch_dtype") or "float32")
    if dtype not in DTYPES:
        raise ConfigError(f"the dtype {dtype} is not supported; give --dtype as one of {', '.join(DTYPES)}")
    return dtype
