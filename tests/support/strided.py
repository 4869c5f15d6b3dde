"""Calls kernels as plain PyTorch code might: with transposes, slices and broadcasts."""

import torch

from pdspec.device.batch import ForwardBatch, SamplingTensors
from pdspec.kernels.interface import KvCache, Rotary
from tests.support.tensors import make_forward_batch, make_kv


def through_every_kernel(kernels, strided):
    """Results by name, and what was written in place. The inputs have the same values whether `strided` or not."""
    generator = torch.Generator().manual_seed(0)

    def place(tensor):
        tensor = tensor.to(kernels.device)
        if not strided:
            return tensor
        return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]

    def normal(*shape):
        return place(torch.randn(shape, generator=generator))

    host = make_kv(1, 1, 16, torch.float32)
    kv = KvCache(host.data.to(kernels.device), host.page_table.to(kernels.device))
    batch = ForwardBatch(*map(place, make_forward_batch(host, (0, 0, [3, 1, 4]), (1, 0, [1, 5])).tensors))
    matrix = kernels.pack(normal(24, 16), gate="silu")
    rotary = Rotary(normal(3, 16), normal(16), normal(16), 1e-6)
    residual = normal(5, 16)
    zeros = torch.zeros(5, dtype=torch.int64, device=kernels.device)
    greedy = SamplingTensors(torch.zeros(5, 4, device=kernels.device), zeros, zeros)
    return {
        "embed": kernels.embed(kernels.pack(normal(9, 16)), batch.tokens),
        "linear": kernels.linear(normal(16, 5).T, matrix),
        "rms_norm": kernels.rms_norm(residual, normal(16), 1e-5, add=normal(5, 16)),
        "rms_norm, broadcast": kernels.rms_norm(residual, normal(16), 1e-5, add=normal(16)),
        "add": kernels.add(residual, normal(5, 16)).clone(),
        "add, broadcast": kernels.add(residual, normal(5, 1)).clone(),
        "scale": kernels.scale(residual[:, 4:], 0.5),
        "residual": residual,
        "join": kernels.join(normal(5, 3), normal(5, 16)[:, 2:9]),
        "rope_and_store": kernels.rope_and_store(normal(5, 4 * 16), batch, rotary, kv, 0),
        "attention": kernels.attention(normal(2 * 16, 5).T, batch, kv, 0),
        "sample": kernels.sample(normal(5, 40), greedy),
        "topk": kernels.topk(normal(5, 40), greedy, 2),
        "gather_logprobs": kernels.gather_logprobs(normal(5, 40), zeros, torch.ones(5, 2, device=zeros.device))[:, 0],
    }
