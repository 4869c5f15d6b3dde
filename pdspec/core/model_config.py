"""What all decoder families have in config.json. A family with more options adds them in a subclass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pdspec.core.config_reader import ConfigReader
from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.core.errors import ConfigError
from pdspec.core.moe_config import MoeConfig
from pdspec.core.rope_config import RopeConfig, read_rope

DTYPES = ("bfloat16", "float16", "float32")

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

_LARGEST_HEAD = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentConfig:
    """The sizes of latent attention (MLA)."""

    q_rank: int  # of the queries' own compression, or 0 if they have none
    kv_rank: int  # of the latent vector
    nope_dim: int  # the part of a head's query and key that has no position
    rope_dim: int  # the rest. All heads share that part of the key
    value_dim: int
    rope_interleaved: bool

    IDENTITY: ClassVar[tuple[str, ...]] = ("q_rank", "kv_rank", "nope_dim", "rope_dim", "value_dim", "rope_interleaved")

    def __post_init__(self) -> None:
        if self.rope_dim % 2:
            raise ConfigError(f"config.json: qk_rope_head_dim is {self.rope_dim}, but must be even")
        if self.kv_rank > _LARGEST_HEAD:
            raise ConfigError(f"config.json: kv_lora_rank is {self.kv_rank}, but must be at most {_LARGEST_HEAD}")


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
    sinks: bool = False  # whether each head has an attention sink
    latent: LatentConfig | None = None  # with it there is one KV head, and `head_dim` is a query's
    moe: MoeConfig | None = None
    delta_net: DeltaNetConfig | None = None  # of a hybrid model
    attention_gate: bool = False  # whether q_proj also gives a gate for each head's output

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
        "sinks",
        "latent",
        "moe",
        "delta_net",
        "attention_gate",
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
        latent: LatentConfig | None = None,
        **options: Any,
    ) -> Self:
        """Reads the sizes. The family gives its `options`, and its `windows` and `rope` if they are unusual."""
        hidden_size = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.size("head_dim", hidden_size // heads)
        if latent:
            kv_heads = 1
            head_dim = latent.nope_dim + latent.rope_dim
        if heads % kv_heads:
            raise ConfigError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
        if head_dim % 2 or head_dim > _LARGEST_HEAD:
            raise ConfigError(f"head_dim is {head_dim}, but must be even and at most {_LARGEST_HEAD}")

        config.require("is_causal", True)
        if windows is None:
            config.per_layer("layer_types", (FULL_ATTENTION,))
            windows = [0] * config.size("num_hidden_layers")

        rope = rope or read_rope(config)
        if rope.rotated(head_dim) % 2 or not rope.rotated(head_dim):
            raise ConfigError(f"config.json: partial_rotary_factor must leave RoPE whole pairs of a head's {head_dim}")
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
            latent=latent,
            **options,
        )


def nested_text_config(raw: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """The language model's part of a multimodal config.json. Older ones have it at the top level."""
    text = ConfigReader(raw).section("text_config") or dict(raw)
    tied = raw.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    return text | {"model_type": model_type, "tie_word_embeddings": tied}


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
        default = "bfloat16" if raw.get("model_type") == "gpt_oss" else "float32"  # its config.json names none
        sections = (raw, ConfigReader(raw).section("text_config"))
        named = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
        dtype = str(next(filter(None, named), default))
    if dtype not in DTYPES:
        raise ConfigError(f"the dtype {dtype} is not supported; give --dtype as one of {', '.join(DTYPES)}")
    return dtype
