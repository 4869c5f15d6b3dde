"""What every draft has in trainable form, and what fitting asks of it."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdspec.core.model_config import ModelConfig
from pdspec.core.rope_config import RopeConfig
from pdspec.layers.rope import rope_table
from pdspec.training.responses import Response
from pdspec.training.target import Target

_NEGLIGIBLE = 20  # how far a score is under the best, once its weight is lost in float32


class Setup(NamedTuple):
    """What the target and its responses decide about a draft."""

    target: Target
    aux_layers: tuple[int, ...]
    aux_scale: Tensor  # the typical size of each element of the auxiliary hidden states
    ids: Tensor  # the draft's vocabulary
    rarest_token: int  # in the responses
    positions: int
    depth: int


class Unrolled(NamedTuple):
    """A draft's predictions along a response. From root r, depth d + 1 is trained against `response.hidden[r + d]`."""

    roots: Tensor  # rising indices into `response.hidden`
    logits: list[Tensor]  # for each depth: [roots, draft vocabulary], less the last roots, where the response ends
    confidences: list[Tensor] | None = None  # for each depth: the logit of the acceptance probability, by root


class TrainableDraft(nn.Module):
    """The embedding and the LM head are the target's, frozen, which spares data and time."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        target = setup.target
        config = target.config
        self.setup = setup
        self.config = config
        self.fc = nn.Linear(len(setup.aux_scale), config.hidden_size, bias=False)
        self.embedding = nn.Buffer(target.embedding, persistent=False)
        self.output = nn.Buffer(target.lm_head[setup.ids] * target.logit_scale, persistent=False)
        self.scale = nn.Buffer(setup.aux_scale, persistent=False)
        angles = rope_table(RopeConfig("default", config.rope.theta), config.head_dim, setup.positions)
        self.angles = nn.Buffer(angles, persistent=False)

    def unroll(self, response: Response, generator: torch.Generator | None = None) -> Unrolled:
        """From every root of the response. With a `generator`, a draft may take only a sample of them."""
        raise NotImplementedError

    def export(self, dtype: str, folder: Path) -> None:
        raise NotImplementedError

    def _final_norm(self) -> nn.RMSNorm:
        """It starts as the target's, which suits the LM head."""
        norm = nn.RMSNorm(self.config.hidden_size, self.config.eps)
        norm.weight.data.copy_(self.setup.target.norm)
        return norm

    def _project(self, aux_hidden_states: Tensor) -> Tensor:
        projected: Tensor = self.fc(aux_hidden_states.float() / self.scale)
        return projected.float()

    def _weights(self) -> dict[str, Tensor]:
        """For serving, with `scale` folded into fc."""
        return self.state_dict() | {"fc.weight": self.fc.weight.detach() / self.scale}


class Projections(nn.Module):
    """Attention's weights."""

    def __init__(self, config: ModelConfig, inputs: int) -> None:
        super().__init__()
        q_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(inputs, q_size, bias=False)
        self.k_proj = nn.Linear(inputs, kv_size, bias=False)
        self.v_proj = nn.Linear(inputs, kv_size, bias=False)
        self.o_proj = nn.Linear(q_size, config.hidden_size, bias=False)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = functional.silu(self.gate_proj(x))
        update: Tensor = self.down_proj(gate * self.up_proj(x))
        return update


def attention_weights(scores: Tensor) -> Tensor:
    """A softmax whose negligible weights are zero. As subnormal numbers they would halve some CPUs' speed."""
    least = scores.detach().amax(-1, keepdim=True) - _NEGLIGIBLE
    return scores.masked_fill(scores < least, -torch.inf).softmax(-1)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [..., heads, head_dim], and `angles` is [..., head_dim]: the RoPE table's rows for its positions."""
    first, second = x.chunk(2, -1)
    cos, sin = angles.unsqueeze(-2).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
