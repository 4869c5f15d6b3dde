"""Mixtral: Mistral with experts in every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_windows
from pdspec.core.moe_config import MoeConfig, Routing
from pdspec.layers.base import StoredNames
from pdspec.layers.experts import ExpertStyle
from pdspec.layers.moe import MoeStyle
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.registry import register_model


@register_model("mixtral", "MixtralForCausalLM")
class Mixtral(MoeLM):
    style = MoeStyle("block_sparse_moe", experts=ExpertStyle(names=("w1", "w3", "w2")))
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        sliding = [bool(config.get("sliding_window"))] * config.size("num_hidden_layers")
        return ModelConfig.read(config, read_windows(config, sliding), moe=read_uniform_moe(config))

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(lambda name: name.replace(".mlp.", ".block_sparse_moe."))  # transformers 5's own name
        super().adapt(checkpoint)


def read_uniform_moe(config: ConfigReader) -> MoeConfig:
    """Every layer has experts of the intermediate size, and weighs the chosen ones by a softmax over them."""
    routing = Routing(experts=config.size("num_local_experts"), top_k=config.size("num_experts_per_tok"))
    return MoeConfig(routing=routing, expert_size=config.size("intermediate_size"))
