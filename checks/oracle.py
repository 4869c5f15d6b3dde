"""The made-up target in plain PyTorch, with no pages, batches or kernels of ours."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from checks.model import Model
from pdspec.layers.rope import rope_table


class Oracle:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.device = device
        self._config = model.config
        self._weights = load_file(model.target / "model.safetensors", device=str(device))

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int], count: int, dtype: torch.dtype) -> Tensor:
        """float32 [count, vocabulary]: the logits behind the last `count` tokens, run in `dtype`."""
        inputs = torch.tensor(tokens[:-1], device=self.device)
        angles = rope_table(self._config.rope, self._config.head_dim, len(inputs)).to(self.device)
        residual = self._weights["model.embed_tokens.weight"][inputs].to(dtype)
        for index in range(self._config.layers):
            layer = f"model.layers.{index}"
            x = self._norm(residual, f"{layer}.input_layernorm")
            residual = residual + self._attention(x, angles, f"{layer}.self_attn")
            x = self._norm(residual, f"{layer}.post_attention_layernorm")
            residual = residual + self._mlp(x, f"{layer}.mlp")
        return self._linear(self._norm(residual[-count:], "model.norm"), "lm_head").float()

    def _attention(self, x: Tensor, angles: Tensor, name: str) -> Tensor:
        def heads(projection: str) -> Tensor:
            """[heads, tokens, head_dim]. Fused float32 attention needs the KV heads repeated."""
            projected = self._linear(x, f"{name}.{projection}")
            own = projected.unflatten(1, (-1, self._config.head_dim)).transpose(0, 1)
            return torch.repeat_interleave(own, self._config.heads // len(own), dim=0).contiguous()

        q = _rotate(heads("q_proj"), angles)
        k = _rotate(heads("k_proj"), angles)
        v = heads("v_proj")
        mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)
        return self._linear(mixed[0].transpose(0, 1).flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gate = self._linear(x, f"{name}.gate_proj")
        up = self._linear(x, f"{name}.up_proj")
        return self._linear(functional.silu(gate) * up, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"].to(x.dtype))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights[f"{name}.weight"].float()
        return functional.rms_norm(x.float(), weight.shape, weight, self._config.eps).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
