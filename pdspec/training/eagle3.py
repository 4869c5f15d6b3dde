"""An EAGLE-3 head in trainable form. Its parameters have the names of the SpecForge layout."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pdspec.core.model_config import ModelConfig
from pdspec.spec.drafters.eagle.config import LAYER_IDS
from pdspec.training.export import layer_settings, write_draft
from pdspec.training.responses import Response
from pdspec.training.trainable import MLP, Projections, Setup, TrainableDraft, Unrolled, attention_weights, rotate


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.self_attn = Projections(config, 2 * config.hidden_size)  # the embedding and the hidden state, side by side
        self.mlp = MLP(config)


class _KV(NamedTuple):
    keys: Tensor  # [tokens, kv_heads, head_dim], like the values
    values: Tensor


class TrainableEagle3(TrainableDraft):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.midlayer = _Layer(self.config)
        self.norm = self._final_norm()

    def unroll(self, response: Response, generator: torch.Generator | None = None) -> Unrolled:
        """As a server would draft along the true path.

        In step s, root r takes the response's token r + s, so it is trained against `response.hidden[r + s]`.
        It sees the KV of draft extend up to the root, and that of its own earlier steps.
        """
        layer = self.midlayer
        first = response.prompt_len - 1
        roots = len(response.hidden)
        residual = self._project(response.aux_hidden_states[:-1])
        x = self._input(response.tokens[1:-1], residual)
        extended = self._keys_and_values(x, 0)
        positions = torch.arange(first + roots, device=x.device)
        after_root = positions > positions[first:, None]  # [roots, positions]

        # There is one layer, so the prompt matters only through its keys and values.
        x = x[first:]
        residual = residual[first:]
        drafted: list[_KV] = []
        logits = []
        for step in range(min(self.setup.depth, roots)):
            count = roots - step
            if step:
                residual = residual[:count]
                x = self._input(response.tokens[first + 1 + step : -1], residual)
                drafted.append(self._keys_and_values(x, first + step))
            q = self._rotate(layer.self_attn.q_proj(x), first + step)
            with torch.autocast(x.device.type, enabled=False):  # small products of ever new shapes gain nothing
                attended = self._attend(q, extended, after_root[:count], drafted)
            residual = residual + layer.self_attn.o_proj(attended)
            residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
            logits.append(self.norm(residual) @ self.output.T)
        return Unrolled(torch.arange(roots, device=x.device), logits)

    def export(self, dtype: str, folder: Path) -> None:
        ids = self.setup.ids
        aux_layers = self.setup.aux_layers
        tensors = self._weights() | {
            "lm_head.weight": self.output,
            "d2t": ids - torch.arange(len(ids)),
            "t2d": torch.zeros(self.config.vocab_size, dtype=torch.bool).index_fill(0, ids, True),
        }
        settings = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "target_hidden_size": self.config.hidden_size,
            "draft_vocab_size": len(ids),
            **layer_settings(self.config),
            # vLLM reads the first, as the layers that the hidden states enter.
            # SGLang reads the second, as those that they leave.
            LAYER_IDS: list(aux_layers),
            "eagle_config": {LAYER_IDS: [aux_layer - 1 for aux_layer in aux_layers], "use_aux_hidden_state": True},
        }
        write_draft(folder, settings, tensors, dtype)

    def _attend(self, q: Tensor, extended: _KV, masked: Tensor, drafted: list[_KV]) -> Tensor:
        """Each root attends to `extended` where it is not `masked`, and to its own entry in each of `drafted`."""
        roots = len(q)
        q = q * self.config.head_dim**-0.5
        q = q.unflatten(1, (self.config.kv_heads, -1)).transpose(0, 1)  # [kv_heads, roots, group, head_dim]

        def own_entries(x: Tensor) -> Tensor:
            return x[:roots].transpose(0, 1)[:, :, None]  # [kv_heads, roots, 1, head_dim]

        scores = torch.einsum("hrgd,shd->hrgs", q, extended.keys).masked_fill(masked[:, None, :], -torch.inf)
        own_scores = [(q * own_entries(kv.keys)).sum(-1, keepdim=True) for kv in drafted]
        probabilities = attention_weights(torch.cat([scores, *own_scores], -1))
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
        values = attention.v_proj(x).float().unflatten(1, (-1, self.config.head_dim))
        return _KV(self._rotate(attention.k_proj(x), position), values)

    def _rotate(self, x: Tensor, position: int) -> Tensor:
        """[tokens, heads * head_dim] to [tokens, heads, head_dim]."""
        return rotate(x.unflatten(1, (-1, self.config.head_dim)), self.angles[position : position + len(x)])
