"""The toy plugin's family again, with an MLP that is only PyTorch."""

import torch
from torch import nn

from pdspec.layers.attention import Attention
from pdspec.layers.causal_lm import DecoderLayer
from tests.plugins.toy_plugin import Arcee


class TorchMLP(nn.Module):
    """Nothing of ours: parameters, a buffer that is computed, and a result that is not contiguous."""

    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.register_buffer("exponent", torch.tensor(2), persistent=False)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu() ** self.exponent).T.contiguous().T


class PlainArcee(Arcee):
    def build_layer(self, index):
        return DecoderLayer(self.config, Attention(self.config, 0, self.config.rope), TorchMLP(self.config))
