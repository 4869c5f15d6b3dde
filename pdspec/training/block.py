"""DFlash and DSpark in trainable form. Their parameters have their makers' names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdspec.core.model_config import ModelConfig
from pdspec.spec.block.config import token_map_settings
from pdspec.training.export import layer_settings, write_draft
from pdspec.training.responses import Response
from pdspec.training.trainable import MLP, Projections, Setup, TrainableDraft, Unrolled, rotate

_ROOT_STRIDE = 4  # one root in so many is trained in each epoch, as neighbouring blocks teach much the same
_LARGEST_RANK = 256


class _Attention(Projections):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.hidden_size)
        self.q_norm = nn.RMSNorm(config.head_dim, config.eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.eps)
        self._config = config

    def forward(self, x: Tensor, angles: Tensor, context: Tensor, context_angles: Tensor, masked: Tensor) -> Tensor:
        """`x` is [blocks, block size, hidden_size]. A block sees itself, and `context` where it is not `masked`."""
        config = self._config
        q = rotate(self.q_norm(self._by_head(self.q_proj(x))), angles) * config.head_dim**-0.5
        q = q.unflatten(2, (config.kv_heads, -1))  # [blocks, block size, kv_heads, group, head_dim]
        keys, values = self._keys_and_values(context, context_angles)
        own_keys, own_values = self._keys_and_values(x, angles)

        with torch.autocast(x.device.type, enabled=False):  # small products of ever new shapes gain nothing
            scores = torch.einsum("bihgd,shd->hbigs", q, keys).masked_fill(masked[:, None, None], -torch.inf)
            own_scores = torch.einsum("bihgd,bjhd->hbigj", q, own_keys)
            probabilities = torch.cat([scores, own_scores], -1).softmax(-1)
            weights, own_weights = probabilities.split([len(keys), x.shape[1]], -1)
            attended = torch.einsum("hbigs,shd->bihgd", weights, values)
            attended = attended + torch.einsum("hbigj,bjhd->bihgd", own_weights, own_values)
        update: Tensor = self.o_proj(attended.flatten(2))
        return update

    def _keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.k_norm(self._by_head(self.k_proj(x)))
        return rotate(keys, angles), self._by_head(self.v_proj(x))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.float().view(*x.shape[:-1], -1, self._config.head_dim)


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.eps)
        self.mlp = MLP(config)

    def forward(self, residual: Tensor, *attention_inputs: Tensor) -> Tensor:
        residual = residual + self.self_attn(self.input_layernorm(residual), *attention_inputs)
        result: Tensor = residual + self.mlp(self.post_attention_layernorm(residual))
        return result


class TrainableDFlash(TrainableDraft):
    """In z-lab's layout: each mask predicts the token at its own position."""

    first_row = 1  # of a block, the first that predicts a token

    def __init__(self, setup: Setup, layers: int) -> None:
        self.block_size = self.first_row + setup.depth
        super().__init__(setup._replace(positions=setup.positions + self.block_size))
        config = self.config
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.eps)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(layers))
        self.norm = self._final_norm()

    def unroll(self, response: Response, generator: torch.Generator | None = None) -> Unrolled:
        total = len(response.hidden)
        roots = torch.arange(total)
        if generator:
            roots = torch.randperm(total, generator=generator)[: -(-total // _ROOT_STRIDE)].sort().values
        counts = [int((roots + depth < total).sum()) for depth in range(self.setup.depth)]
        roots = roots.to(response.tokens.device)

        anchors = response.prompt_len + roots
        hidden = self._run_blocks(response, anchors)[:, self.first_row :]
        hidden = hidden.transpose(0, 1).contiguous()  # [depth, roots, hidden_size]
        parent_positions = anchors + torch.arange(self.setup.depth, device=roots.device)[:, None]
        parents = response.tokens[parent_positions.clamp(max=len(response.tokens) - 1)]
        logits, confidences = self._predict(hidden, parents)

        def within_response(by_depth: Tensor) -> list[Tensor]:
            return [rows[:count] for rows, count in zip(by_depth.unbind(), counts, strict=True) if count]

        return Unrolled(roots, within_response(logits), None if confidences is None else within_response(confidences))

    def export(self, dtype: str, folder: Path) -> None:
        options = self._input_settings()
        if self.setup.target.logit_scale != 1:
            options["output_multiplier"] = self.setup.target.logit_scale
        write_draft(folder, self._settings("DFlashDraftModel", dflash_config=options), self._weights(), dtype)

    def _predict(self, hidden: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits and any confidences, given the token before each."""
        return functional.linear(hidden, self.output), None

    def _run_blocks(self, response: Response, anchors: Tensor) -> Tensor:
        """[anchors, block size, hidden_size]. A block sees the target's hidden states before its anchor's position."""
        device = anchors.device
        context = self.hidden_norm(self._project(response.aux_hidden_states))
        masked = torch.arange(len(context), device=device) >= anchors[:, None]
        tokens = anchors.new_full((len(anchors), self.block_size), self.setup.rarest_token)
        tokens[:, 0] = response.tokens[anchors]
        angles = self.angles[anchors[:, None] + torch.arange(self.block_size, device=device)]

        residual = self.embedding[tokens]
        for layer in self.layers:
            residual = layer(residual, angles, context, self.angles[: len(context)], masked)
        hidden: Tensor = self.norm(residual)
        return hidden

    def _input_settings(self) -> dict[str, Any]:
        leaving = [layer - 1 for layer in self.setup.aux_layers]
        return {"mask_token_id": self.setup.rarest_token, "target_layer_ids": leaving}

    def _settings(self, architecture: str, **own: Any) -> dict[str, Any]:
        return {
            "architectures": [architecture],
            "model_type": "qwen3",
            "num_hidden_layers": len(self.layers),
            "layer_types": ["full_attention"] * len(self.layers),
            "num_target_layers": self.config.layers,
            "block_size": self.block_size,
            **layer_settings(self.config),
            **own,
            **token_map_settings(self.setup.ids.tolist()),
        }


class TrainableDSpark(TrainableDFlash):
    """In DeepSpec's layout: each row predicts the next token, with a Markov head and a confidence head.

    The Markov head's first table is learnt as a projection of the embedding, so that rare tokens have good rows too.
    """

    first_row = 0

    def __init__(self, setup: Setup, layers: int) -> None:
        super().__init__(setup, layers)
        hidden_size = self.config.hidden_size
        rank = min(_LARGEST_RANK, max(hidden_size // 128 * 32, 16))
        self.markov_input = nn.Linear(hidden_size, rank, bias=False)
        self.markov_output = nn.Parameter(torch.zeros(len(setup.ids), rank))
        self.confidence = nn.Linear(hidden_size + rank, 1)

    def export(self, dtype: str, folder: Path) -> None:
        target = self.setup.target
        rank = self.markov_input.out_features
        tensors = self._weights()
        del tensors["markov_input.weight"]
        markov_w2 = torch.zeros(self.config.vocab_size, rank).index_copy(
            0, self.setup.ids, tensors.pop("markov_output")
        )
        tensors |= {
            "embed_tokens.weight": target.embedding,
            "lm_head.weight": target.lm_head * target.logit_scale,
            "markov_head.markov_w1.weight": self._markov_rows(target.embedding).detach(),
            "markov_head.markov_w2.weight": markov_w2,
            "confidence_head.proj.weight": tensors.pop("confidence.weight"),
            "confidence_head.proj.bias": tensors.pop("confidence.bias"),
        }
        settings = self._settings(
            "Qwen3DSparkModel",
            **self._input_settings(),
            num_anchors=self.setup.positions // _ROOT_STRIDE,  # DeepSpec requires it, though only to train
            markov_rank=rank,
            markov_head_type="vanilla",
            enable_confidence_head=True,
            confidence_head_with_markov=True,
        )
        write_draft(folder, settings, tensors, dtype)

    def _predict(self, hidden: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        rows = self._markov_rows(self.embedding[parents])
        logits = functional.linear(hidden, self.output) + functional.linear(rows, self.markov_output)
        features = torch.cat([hidden, rows], -1).detach()  # the confidence follows the draft, and does not shape it
        return logits, self.confidence(features).squeeze(-1)

    def _markov_rows(self, embedded: Tensor) -> Tensor:
        rows: Tensor = self.markov_input(functional.rms_norm(embedded, embedded.shape[-1:], eps=self.config.eps))
        return rows
