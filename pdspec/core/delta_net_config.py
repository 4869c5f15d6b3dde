"""The settings of a hybrid model's gated delta nets."""

from dataclasses import dataclass
from typing import ClassVar

from pdspec.core.errors import ConfigError

_LARGEST_HEAD = 256
_CONV_SIZES = range(2, 9)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNetConfig:
    """Each key head serves a group of value heads. kernels/reference/delta_net.py has the arithmetic."""

    layers: tuple[int, ...]  # those that have a delta net in place of attention
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int  # the tokens that the convolution reads, the newest included

    IDENTITY: ClassVar[tuple[str, ...]] = ("layers", "key_heads", "value_heads", "key_dim", "value_dim", "conv_size")

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ConfigError(
                f"config.json: linear_num_value_heads ({self.value_heads}) is not a multiple of "
                f"linear_num_key_heads ({self.key_heads})"
            )
        for name, size in (("linear_key_head_dim", self.key_dim), ("linear_value_head_dim", self.value_dim)):
            if size > _LARGEST_HEAD:
                raise ConfigError(f"config.json: {name} is {size}, but must be at most {_LARGEST_HEAD}")
        if self.conv_size not in _CONV_SIZES:
            raise ConfigError(
                f"config.json: linear_conv_kernel_dim is {self.conv_size}, "
                f"but must be from {_CONV_SIZES[0]} to {_CONV_SIZES[-1]}"
            )

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of one key head's convolution: its query, its key, and its group's values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def projected(self) -> int:
        """What the input projection gives for one key head: the channels, and then its group's output gates."""
        return self.channels + self.group * self.value_dim
