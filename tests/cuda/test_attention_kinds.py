"""Latent attention, sinks and partial RoPE on the Triton kernels, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.rope_config import RopeConfig
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8
from pdspec.layers.rope import rope_table
from pdspec.runner.check import Sizes
from pdspec.runner.check.kernels import CASES
from pdspec.runner.check.trial import Trial
from tests.conformance import cases
from tests.cuda.compare import close, on_device, quiet_interpreter
from tests.support.tensors import make_forward_batch, make_kv, random_tree

pytestmark = quiet_interpreter


def copy_to(kv, device):
    return KvCache(kv.data.to(device, copy=True), kv.page_table.to(device))


def table_of(rotated, device):
    return rope_table(RopeConfig("default", 1e4), rotated, 700).to(device)


@pytest.mark.parametrize(("head_dim", "rotated", "norms"), [(128, 64, True), (20, 6, True), (22, 18, False)])
def test_partial_rope(both, device, head_dim, rotated, norms):
    host = make_kv(2, 2, head_dim, torch.float16)
    caches = [copy_to(host, device) for _ in both]
    norms = (*(torch.rand(2, head_dim, device=device) + 0.5), 1e-6) if norms else ()
    rotary = Rotary(table_of(rotated, device), *norms)
    batch = on_device(make_forward_batch(host, (1, 70, [0] * 3), (0, 9, [0])), device)
    qkv = torch.randn(4, 10 * head_dim).to(device, torch.float16)
    close(*(k.rope_and_store(qkv, batch, rotary, kv, 1) for k, kv in zip(both, caches, strict=True)), torch.float16)
    close(caches[0].data, caches[1].data, torch.float16)


@pytest.mark.parametrize(("window", "nodes"), [(0, 1), (0, 5), (20, 5)])
def test_a_sink_counts_once_however_the_keys_are_split(both, device, window, nodes):
    host = make_kv(2, 1, 24, torch.float16, 16, pages_each=44)
    host.data.normal_()
    runs = [(req_index, length, [0] * nodes, random_tree(nodes)) for req_index, length in enumerate([0, 690, 30])]
    batch = on_device(make_forward_batch(host, *runs), device, len(runs))
    q = 2 * torch.randn(len(batch.tokens), 6 * 24).to(device, torch.float16)
    sinks = torch.tensor([8, 0, -torch.inf, 200, -3, 6], device=device)  # 8 weighs about as much as 690 keys
    close(*(k.attention(q, batch, copy_to(host, device), 0, window, None, sinks) for k in both), torch.float16)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "heads", "latent_dim", "rope_dim", "nope_dim", "value_dim", "page_size", "interleaved"),
    [
        (torch.bfloat16, torch.bfloat16, 16, 512, 64, 128, 128, 16, True),
        (torch.float16, FP8, 8, 512, 64, 128, 128, 16, True),
        (torch.float16, torch.float16, 43, 150, 18, 7, 9, 5, False),  # the last group of heads is short
        (torch.float32, torch.float32, 3, 38, 10, 14, 11, 4, True),
    ],
    ids=["DeepSeek-V3", "Kimi K2 with FP8 KV", "many heads", "few heads"],
)
def test_latent_attention_on_prompts_trees_and_split_contexts(
    both, device, dtype, kv_dtype, heads, latent_dim, rope_dim, nope_dim, value_dim, page_size, interleaved
):
    key_scale = 0.3 if kv_dtype == FP8 else 1.0
    host = make_kv(1, 2, latent_dim + rope_dim, torch.float32, page_size, pages_each=620 // page_size, planes=1)
    host.data.normal_(std=1 / key_scale)
    host.data[0] = torch.nan
    host.page_table[1, 1 + 8 // page_size :] = 0  # the padding page
    host = KvCache(host.data.to(kv_dtype), host.page_table)
    caches = [copy_to(host, device) for _ in both]
    norm = torch.rand(latent_dim, device=device) + 0.5
    rotary = Rotary(table_of(rope_dim, device), None, norm, 1e-6, key_scale, interleaved=interleaved)
    weight = (torch.randn(heads, nope_dim + value_dim, latent_dim) * latent_dim**-0.5).to(dtype)
    up = both[0].pack_latent(*weight.tensor_split([nope_dim], 1))
    scale = 1.5 * (nope_dim + rope_dim) ** -0.5

    steps = [
        [(1, 0, [0] * 7), (2, 33, [0] * 5, random_tree(5))],
        [(1, 7, [0]), (0, 600, [0])],
        [(0, 560, [0] * 3, [0, 0, 0])],
    ]
    for runs in steps:
        batch = on_device(make_forward_batch(host, *runs), device, len(runs))
        compressed = torch.randn(len(batch.tokens), 2 * (latent_dim + rope_dim)).to(device, dtype)[:, ::2]
        for kernels, kv in zip(both, caches, strict=True):
            kernels.store_latent(compressed, batch, rotary, kv, 1)
        stored, expected = (kv.data[1:].float() for kv in caches)
        if kv_dtype == FP8:  # a value near a tie may round to the other neighbour
            assert (stored != expected).sum() <= 2
        else:
            close(stored, expected, dtype)

        q = torch.randn(len(batch.tokens), 2 * heads * (nope_dim + rope_dim)).to(device, dtype)[:, ::2]
        close(*(k.latent_attention(q, batch, rotary, up, caches[0], 1, scale) for k in both), dtype)


def test_latent_pages_of_another_size_are_refused(both, device):
    host = make_kv(1, 1, 24, torch.float16, planes=1)
    batch = on_device(make_forward_batch(host, (0, 0, [0])), device)
    rotary = Rotary(table_of(8, device), k_norm=torch.ones(32, device=device))
    x = torch.zeros(1, 40, dtype=torch.float16, device=device)
    with pytest.raises(ValueError, match="24 values are not a latent vector of 32 and a RoPE key of 8"):
        both[0].store_latent(x, batch, rotary, copy_to(host, device), 0)


def test_slots_of_one_plane_are_copied(both, device):
    host = make_kv(1, 5, 576, torch.float16, pages_each=2, planes=1)
    host.data.normal_()
    caches = [copy_to(host, device) for _ in both]
    source, destination = torch.tensor([[[5, 7, 10], [17, 18, 21]], [[5, 6, 7], [16, 17, 18]]], device=device)
    for kernels, kv in zip(both, caches, strict=True):
        kernels.copy_slots(kv, source, destination)
    assert_close(caches[0].data, caches[1].data, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["deepseek-v2-int4", "deepseek-v3-fp8"])
def test_rounding_in_latent_attention_does_not_fail_the_launch_check(triton_kernels, tmp_path_factory, name):
    config = cases.write(name, tmp_path_factory.getbasetemp()).config(chunk_size=8)
    trial = Trial(Sizes.read(config, triton_kernels), triton_kernels, thorough=False)
    errors = [each.error for kernel in ("store_latent", "latent_attention") for each in CASES[kernel](trial)]
    assert len(errors) == 4
    assert max(errors) < 1
