"""An EAGLE-3 head in trainable form. Its parameters have the names of the SpecForge layout."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdspec.core.model_config import ModelConfig
from pdspec.core.rope_config import RopeConfig
from pdspec.layers.rope import rope_table
from pdspec.training.responses import Response


class _Attention(nn.Module):
    """It reads the token's embedding and the hidden state, side by side."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = 2 * config.hidden_size
        q_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(inputs, q_size, bias=False)
        self.k_proj = nn.Linear(inputs, kv_size, bias=False)
        self.v_proj = nn.Linear(inputs, kv_size, bias=False)
        self.o_proj = nn.Linear(q_size, config.hidden_size, bias=False)


class _MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = functional.silu(self.gate_proj(x))
        update: Tensor = self.down_proj(gate * self.up_proj(x))
        return update


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.self_attn = _Attention(config)
        self.mlp = _MLP(config)


class _KV(NamedTuple):
    keys: Tensor  # [tokens, kv_heads, head_dim], like the values
    values: Tensor


class TrainableHead(nn.Module):
    """The embedding and the LM head are the target's, frozen, which spares data and time."""

    def __init__(self, config: ModelConfig, embedding: Tensor, output: Tensor, scale: Tensor, positions: int) -> None:
        """`output` is the target's LM head, for the draft's vocabulary.

        `scale` is the typical size of each element of the auxiliary hidden states.
        """
        super().__init__()
        self.config = config
        self.fc = nn.Linear(3 * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(config.hidden_size, config.eps)
        self.embedding = nn.Buffer(embedding, persistent=False)
        self.output = nn.Buffer(output.float(), persistent=False)
        self.scale = nn.Buffer(scale, persistent=False)
        angles = rope_table(RopeConfig("default", config.rope.theta), config.head_dim, positions)
        self.angles = nn.Buffer(angles, persistent=False)

    def unroll(self, response: Response, steps: int) -> Iterator[Tensor]:
        """The logits of each draft step, from every root in the response, as a server would draft along the true path.

        In step s, root r takes the response's token r + s, so it is trained against `response.hidden[r + s]`.
        It sees the KV of draft extend up to the root, and that of its own earlier steps.
        """
        layer = self.midlayer
        first = response.prompt_len - 1
        roots = len(response.hidden)
        residual = self.fc(response.aux_hidden_states[:-1].float() / self.scale)
        x = self._input(response.tokens[1:-1], residual)
        extended = self._keys_and_values(x, 0)
        positions = torch.arange(first + roots, device=x.device)
        after_root = positions > positions[first:, None]  # [roots, positions]

        # There is one layer, so the prompt matters only through its keys and values.
        x = x[first:]
        residual = residual[first:]
        drafted: list[_KV] = []
        for step in range(min(steps, roots)):
            count = roots - step
            if step:
                residual = residual[:count]
                x = self._input(response.tokens[first + 1 + step : -1], residual)
                drafted.append(self._keys_and_values(x, first + step))
            q = self._rotate(layer.self_attn.q_proj(x), first + step)
            attended = self._attend(q, extended, after_root[:count], drafted)
            residual = residual + layer.self_attn.o_proj(attended)
            residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
            yield self.norm(residual) @ self.output.T

    def tensors(self) -> dict[str, Tensor]:
        """For serving, with `scale` folded into fc."""
        return self.state_dict() | {"fc.weight": self.fc.weight.detach() / self.scale, "lm_head.weight": self.output}

    def _attend(self, q: Tensor, extended: _KV, masked: Tensor, drafted: list[_KV]) -> Tensor:
        """Each root attends to `extended` where it is not `masked`, and to its own entry in each of `drafted`."""
        roots = len(q)
        q = q * self.config.head_dim**-0.5
        q = q.unflatten(1, (self.config.kv_heads, -1)).transpose(0, 1)  # [kv_heads, roots, group, head_dim]

        def own_entries(x: Tensor) -> Tensor:
            return x[:roots].transpose(0, 1)[:, :, None]  # [kv_heads, roots, 1, head_dim]

        scores = torch.einsum("hrgd,shd->hrgs", q, extended.keys).masked_fill(masked[:, None, :], -torch.inf)
        own_scores = [(q * own_entries(kv.keys)).sum(-1, keepdim=True) for kv in drafted]
        probabilities = torch.cat([scores, *own_scores], -1).softmax(-1)
        weights, *own_weights = probabilities.split([len(extended.keys)] + [1] * len(drafted), -1)

        attended = torch.einsum("hrgs,shd->hrgd", weights, extended.values)
        for weight, kv in zip(own_weights, drafted, strict=True):
            attended = attended + weight * own_entries(kv.values)
        return attended.transpose(0, 1).flatten(1)

    def _input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        embedded = self.midlayer.input_layernorm(self.embedding[tokens].float())
        return torch.cat([embedded, self.midlayer.hidden_norm(hidden)], 1)

    def _keys_and_values(self, x: Tensor, position: int) -> _KV:
        attention = self.midlayer.self_attn
        values = attention.v_proj(x).unflatten(1, (-1, self.config.head_dim))
        return _KV(self._rotate(attention.k_proj(x), position), values)

    def _rotate(self, x: Tensor, position: int) -> Tensor:
        """[tokens, heads * head_dim] to [tokens, heads, head_dim]."""
        first, second = x.unflatten(1, (-1, self.config.head_dim)).chunk(2, -1)
        cos, sin = self.angles[position : position + len(x), None].chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
