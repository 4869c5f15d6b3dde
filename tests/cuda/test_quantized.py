"""Quantised matrices and FP8 KV in the Triton kernels, against the reference."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.rope_config import RopeConfig
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8, Form, Quantized
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.rope import rope_table
from pdspec.runner.check.made_up import coarsen, made_up_matrix
from tests.cuda.compare import quiet_interpreter
from tests.support.forms import FORMS
from tests.support.offline import small_config, start
from tests.support.tensors import make_forward_batch, make_kv, random_tree

pytestmark = quiet_interpreter

reference = ReferenceKernels()
TOLERANCE = {torch.bfloat16: 6e-2, torch.float16: 8e-3, torch.float32: 1e-4}


def on_device(batch, device, runs):
    return ForwardBatch(*(tensor.to(device) for tensor in batch.tensors), runs)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("dtype", "num_tokens", "outputs", "inputs", "gate"),
    [
        (torch.bfloat16, 1, 70, 1100, None),  # the inputs are split
        (torch.float16, 19, 37, 300, "silu"),
        (torch.float16, 130, 130, 150, None),
        (torch.float32, 17, 33, 150, None),
    ],
    ids=str,
)
def test_linear(triton_kernels, device, form, dtype, num_tokens, outputs, inputs, gate):
    torch.manual_seed(0)
    weight = made_up_matrix(form, 2 * outputs if gate else outputs, inputs, dtype)
    bias = torch.randn(len(weight.codes)).to(dtype)
    x = torch.randn(num_tokens, inputs).to(dtype)
    if triton_kernels.activation_format(form, dtype):
        x = coarsen(x)
    actual = triton_kernels.linear(x.to(device), triton_kernels.pack(weight, bias, gate))
    expected = reference.linear(x.float(), reference.pack(weight, bias, gate))
    assert_close(actual.float().cpu(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp4", "fp8"])
def test_every_code_is_widened_exactly(triton_kernels, device, kind, dtype):
    """In each plane, and in both words of a register."""
    form = Form(kind, 64, dtype)
    column = torch.arange(128)
    first = torch.arange(32)[:, None] * 16 + column // 2 % 16  # every byte, at even inputs and at odd ones
    codes = ((first + 37 * (column % 2) + 5 * (column // 32)) % (1 << form.bits)).byte()
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN, which the loader refuses
    weight = Quantized(form, dtype, codes, torch.tensor([[0.5, -2.0]], dtype=dtype).repeat(len(codes), 1))
    x = torch.eye(128, dtype=dtype)
    actual = triton_kernels.linear(x.to(device), triton_kernels.pack(weight))
    assert torch.equal(actual.float().cpu(), weight.dequantize().T)


def test_fp8_activations_are_scaled_by_token_and_chunk(triton_kernels, device):
    torch.manual_seed(0)
    form = FORMS["fp8"]
    weight = made_up_matrix(form, 40, 256, torch.float16)
    x = (torch.randn(5, 2, 128) * 10 ** torch.linspace(-2, 1, 10).view(5, 2, 1)).half()
    rounded = x.float()
    if triton_kernels.activation_format(form, torch.float16):
        scales = rounded.abs().amax(2, keepdim=True) / 448
        rounded = (rounded / scales).to(FP8).float() * scales
    actual = triton_kernels.linear(x.flatten(1).to(device), triton_kernels.pack(weight)).float().cpu()
    expected = rounded.flatten(1) @ weight.dequantize().T
    assert ((actual - expected).norm(dim=1) < 4e-3 * expected.norm(dim=1)).all()


def test_fp8_kv_rounds_as_torch_does_and_saturates(triton_kernels, device):
    torch.manual_seed(0)
    host = make_kv(1, 1, 128, FP8)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    qkv = torch.randn(12, 384) * 10 ** torch.linspace(-5, 4, 12)[:, None]
    every_value = torch.arange(127).byte().view(FP8).float()
    qkv[0, 256:382] = every_value[1:] + every_value[:-1]  # each tie, once it is divided by the scale
    batch = make_forward_batch(host, (0, 0, [0] * 12))
    rotary = Rotary(torch.zeros(12, 128, device=device), value_scale=2.0)
    triton_kernels.rope_and_store(qkv.to(device), on_device(batch, device, 1), rotary, kv, 0)
    stored = kv.data.cpu().float()[batch.slots // 4, 0, 0, 1, batch.slots % 4]
    assert torch.equal(stored, (qkv[:, 256:] / 2).clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize(("dtype", "head_dim", "window"), [(torch.bfloat16, 128, 0), (torch.float16, 10, 9)], ids=str)
def test_attention_over_fp8_kv(triton_kernels, device, dtype, head_dim, window):
    torch.manual_seed(0)
    host = make_kv(1, 1, head_dim, FP8, 16)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    table = rope_table(RopeConfig("default", 1e4), head_dim, 200).to(device)
    rotary = Rotary(table, key_scale=0.5, value_scale=2.0)
    for runs in ([(0, 0, [0] * 100), (1, 0, [0])], [(0, 100, [0] * 9, random_tree(9)), (1, 1, [0])]):
        batch = make_forward_batch(host, *runs)
        device_batch = on_device(batch, device, len(runs))
        qkv = torch.randn(len(batch.tokens), 6 * head_dim).to(device, dtype)
        q = triton_kernels.rope_and_store(qkv, device_batch, rotary, kv, 0)
        actual = triton_kernels.attention(q, device_batch, kv, 0, window)
        expected = reference.attention(q.float().cpu(), batch, KvCache(kv.data.cpu(), host.page_table), 0, window)
        assert_close(actual.float().cpu(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_the_launch_check_passes_sound_kernels_and_replaces_a_wrong_product(models, triton_kernels):
    config = small_config(models)
    model = dataclasses.replace(config.model, quantization="int4")
    config = dataclasses.replace(config, model=model, dtype="bfloat16", kv_cache_dtype="fp8_e4m3")
    product = triton_kernels._quantized_product

    def with_the_first_scale_for_all_groups(x, matrix):
        return product(x, dataclasses.replace(matrix, scales=matrix.scales[:1].expand_as(matrix.scales).contiguous()))

    triton_kernels._quantized_product = with_the_first_scale_for_all_groups
    assert start(config, triton_kernels, check=True)[1].fallbacks == ("linear",)
