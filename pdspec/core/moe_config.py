"""The settings of a mixture of experts."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pdspec.core.errors import ConfigError

MAX_EXPERTS = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """How a router's logits become a token's experts and their weights. kernels/reference/experts.py has the steps."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # whether a token's weights are made to add up to 1
    scale: float = 1.0  # multiplies the weights, after that
    groups: int = 1  # equal runs of experts
    top_groups: int = 1  # a token chooses within this many of them

    IDENTITY: ClassVar[tuple[str, ...]] = ("experts", "top_k", "scoring", "normalize", "scale", "groups", "top_groups")

    def __post_init__(self) -> None:
        if self.experts > MAX_EXPERTS:
            raise ConfigError(f"config.json: {self.experts} experts are not supported, only up to {MAX_EXPERTS}")
        if self.experts % self.groups:
            raise ConfigError(f"config.json: n_group ({self.groups}) does not divide the {self.experts} experts")
        if self.top_groups > self.groups:
            raise ConfigError(f"config.json: topk_group ({self.top_groups}) is over n_group ({self.groups})")
        if self.is_grouped and self.scoring == "sigmoid" and self.group_size < 2:
            raise ConfigError(f"config.json: n_group ({self.groups}) leaves a group fewer than two experts")
        on_offer = self.top_groups * self.group_size
        if self.top_k > on_offer:
            raise ConfigError(
                f"config.json: num_experts_per_tok is {self.top_k}, but a token has {on_offer} experts to choose from"
            )

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def is_grouped(self) -> bool:
        return self.top_groups < self.groups


@dataclass(frozen=True, slots=True, kw_only=True)
class MoeConfig:
    routing: Routing
    expert_size: int  # one expert's intermediate size
    dense_layers: tuple[int, ...] = ()  # those that have a plain MLP instead
    shared_size: int = 0  # the intermediate size of the expert that every token takes, if there is one

    IDENTITY: ClassVar[tuple[str, ...]] = ("routing", "expert_size", "dense_layers", "shared_size")
