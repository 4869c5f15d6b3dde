"""Latent attention, attention sinks and partial RoPE in C++, on each instruction set that this machine has."""

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.core.rope_config import RopeConfig
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import Rotary
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.quantized import FP8
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.rope import rope_table
from tests.support.tensors import make_forward_batch, make_kv, random_tree

reference = ReferenceKernels()


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


def random_layer(heads, latent, nope, rope, value, dtype):
    """Gives a function that makes one kernel set's layer, with pages of its own."""
    ups = [(torch.randn(heads, size, latent) * latent**-0.5).to(dtype) for size in (nope, value)]
    table = rope_table(RopeConfig("default", 100.0), rope, 1200)
    rotary = Rotary(table, k_norm=1 + torch.randn(latent) / 4, eps=1e-6, key_scale=0.3, interleaved=True)

    def on(kernels, kv):
        up = kernels.pack_latent(*ups)

        def forward(q, compressed, batch):
            kernels.store_latent(compressed, batch, rotary, kv, 1)
            return kernels.latent_attention(q, batch, rotary, up, kv, 1, 0.2)

        return forward

    return on


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("sizes", [(3, 35, 14, 10, 11), (16, 512, 128, 64, 128)], ids=str)
def test_latent_attention_is_the_references(isa, kv_dtype, sizes):
    heads, latent, nope, rope, _ = sizes
    layer = random_layer(*sizes, torch.float32)
    kvs = [make_kv(1, 2, latent + rope, kv_dtype, planes=1, pages_each=18) for _ in range(2)]
    batch = make_forward_batch(kvs[0], (1, 0, [0] * 60), (2, 0, [0] * 9, random_tree(9)))
    q = torch.randn(69, heads * (nope + rope))
    compressed = torch.randn(69, latent + rope)
    actual = layer(NativeKernels(2, isa), kvs[0])(q, compressed, batch)
    expected = layer(reference, kvs[1])(q, compressed, batch)
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 2e-3, FP8: 2e-2}[
        kv_dtype
    ]  # a stored value may round the other way
    assert_close(actual, expected, atol=tolerance * expected.abs().max().item(), rtol=0)
    assert not kvs[0].layer(0).float().any()


def test_a_token_has_the_same_bits_in_a_prompt_and_alone_on_any_threads(isa):
    """The context crosses a cut of the keys. Alone, a token's heads are shared out among the threads."""
    layer = random_layer(16, 32, 8, 4, 8, torch.bfloat16)
    kv = make_kv(1, 2, 36, torch.bfloat16, planes=1, requests=1, pages_each=270)
    batch = make_forward_batch(kv, (0, 0, [0] * 1030))
    q = torch.randn(1030, 16 * 12)
    compressed = torch.randn(1030, 36)
    expected = layer(NativeKernels(1, isa), kv)(q, compressed, batch)
    for threads in (2, 5):
        forward = layer(NativeKernels(threads, isa), kv)
        for own in (slice(0, 1), slice(700, 701), slice(1020, 1030), slice(1029, 1030)):
            own_batch = ForwardBatch(*(tensor[own] for tensor in batch.tensors))
            assert torch.equal(forward(q[own], compressed[own], own_batch), expected[own])


@pytest.mark.parametrize("window", [0, 9])
def test_sinks_and_partial_rope_are_the_references(isa, window):
    rotary = Rotary(rope_table(RopeConfig("default", 100.0, rotated_share=0.5), 20, 50))
    sinks = torch.tensor([-200.0, -1, 0, 2, 5, 200])
    qkv = torch.randn(50, 10 * 20)

    def attended(kernels):
        kv = make_kv(2, 1, 20, torch.float32)
        batch = make_forward_batch(kv, (1, 0, [0] * 41), (2, 0, [0] * 9, random_tree(9)))
        q = kernels.rope_and_store(qkv, batch, rotary, kv, 0)
        return q, kernels.attention(q, batch, kv, 0, window, None, sinks)

    assert_close(attended(NativeKernels(2, isa)), attended(reference))
