"""An EAGLE-3 head in trainable form. Its parameters have the names of the SpecForge layout."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdspec.core.model_config import ModelConfig, RopeConfig
from pdspec.layers.rope import rope_table
from pdspec.training.responses import Answer


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, mlp = config.width, config.mlp_width
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.input_layernorm = nn.RMSNorm(width, config.eps)
        self.hidden_norm = nn.RMSNorm(width, config.eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.eps)
        self.self_attn = _linears(
            q_proj=(2 * width, q), k_proj=(2 * width, kv), v_proj=(2 * width, kv), o_proj=(q, width)
        )
        self.mlp = _linears(gate_proj=(width, mlp), up_proj=(width, mlp), down_proj=(mlp, width))


class TrainableHead(nn.Module):
    """The embedding and the output head are the target's, frozen, which spares data and time."""

    def __init__(self, config: ModelConfig, embedding: Tensor, output: Tensor, scale: Tensor, positions: int) -> None:
        """`output` is the target's head rows for the draft's vocabulary, and `scale` each feature's typical size."""
        super().__init__()
        self.config = config
        self.fc = nn.Linear(3 * config.width, config.width, bias=False)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.embedding = nn.Buffer(embedding, persistent=False)
        self.output = nn.Buffer(output.float(), persistent=False)
        self.scale = nn.Buffer(scale, persistent=False)
        angles = rope_table(RopeConfig("default", config.rope.theta), config.head_dim, positions)
        self.angles = nn.Buffer(angles, persistent=False)

    def unroll(self, answer: Answer, steps: int) -> Iterator[Tensor]:
        """The logits of each draft step, from every root in the answer, as a server would draft along the true path.

        Row r of step s has the answer's token r + s as its input, so it is scored against `answer.hidden[r + s]`.
        It sees the absorbed rows up to its root, and its own earlier steps.
        """
        layer, first, roots = self.midlayer, answer.prompt_len - 1, len(answer.hidden)
        stream = self.fc(answer.features[:-1].float() / self.scale)
        x = self._input(answer.tokens[1:-1], stream)
        keys, values = self._keys_and_values(x, 0)
        rows = torch.arange(first + roots, device=x.device)
        hidden_from = (rows > rows[first:, None])[:, None, :]
        x, stream, chain = x[first:], stream[first:], []  # one layer: the prompt's rows matter only as keys and values

        for step in range(min(steps, roots)):
            count = roots - step
            if step:
                stream = stream[:count]
                x = self._input(answer.tokens[first + 1 + step : -1], stream)
                chain.append(self._keys_and_values(x, first + step))
            q = self._rotate(layer.self_attn["q_proj"](x), first + step) * self.config.head_dim**-0.5
            q = q.unflatten(1, (self.config.kv_heads, -1)).transpose(0, 1)  # [kv heads, rows, group, head_dim]
            scores = torch.einsum("hrgd,shd->hrgs", q, keys).masked_fill(hidden_from[:count], -torch.inf)
            own = [(q * key[:count].transpose(0, 1)[:, :, None]).sum(-1, keepdim=True) for key, _ in chain]
            weights, *own_weights = torch.cat([scores, *own], -1).softmax(-1).split([len(keys)] + [1] * step, -1)
            attended = torch.einsum("hrgs,shd->hrgd", weights, values)
            for weight, (_, value) in zip(own_weights, chain, strict=True):
                attended = attended + weight * value[:count].transpose(0, 1)[:, :, None]
            stream = stream + layer.self_attn["o_proj"](attended.transpose(0, 1).flatten(1))
            x = layer.post_attention_layernorm(stream)
            stream = stream + layer.mlp["down_proj"](
                functional.silu(layer.mlp["gate_proj"](x)) * layer.mlp["up_proj"](x)
            )
            yield self.norm(stream) @ self.output.T

    def tensors(self) -> dict[str, Tensor]:
        """For serving: the scale of the features is folded into fc."""
        return self.state_dict() | {"fc.weight": self.fc.weight.detach() / self.scale, "lm_head.weight": self.output}

    def _input(self, tokens: Tensor, stream: Tensor) -> Tensor:
        layer = self.midlayer
        return torch.cat([layer.input_layernorm(self.embedding[tokens].float()), layer.hidden_norm(stream)], 1)

    def _keys_and_values(self, x: Tensor, position: int) -> tuple[Tensor, Tensor]:
        attention = self.midlayer.self_attn
        values = attention["v_proj"](x).unflatten(1, (-1, self.config.head_dim))
        return self._rotate(attention["k_proj"](x), position), values

    def _rotate(self, x: Tensor, position: int) -> Tensor:
        first, second = x.unflatten(1, (-1, self.config.head_dim)).chunk(2, -1)
        cos, sin = self.angles[position : position + len(x), None].chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
