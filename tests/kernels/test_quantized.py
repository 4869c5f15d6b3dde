"""Quantised matrices and FP8 KV in the C++ kernels, on each instruction set that this machine has."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.kernels.interface import Rotary
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.quantized import FP8, Form, Quantized, values_of
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.check.made_up import coarsen, made_up_matrix
from tests.support.formats import E2M1
from tests.support.forms import AT_LOAD, FORMS
from tests.support.tensors import make_forward_batch, make_kv, random_tree

reference = ReferenceKernels()
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def native(isa):
    return NativeKernels(2, isa)


def test_the_value_of_each_code():
    assert torch.equal(values_of(torch.arange(16).byte(), FORMS["mxfp4"]), E2M1)
    assert values_of(torch.tensor([0, 8, 15]).byte(), FORMS["int4"]).tolist() == [-8, 0, 7]
    assert values_of(torch.tensor([0, 128, 255]).byte(), FORMS["int8"]).tolist() == [-128, 0, 127]


@forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_linear(native, form, dtype):
    """Under float32 any activations are exact, and otherwise those that int8 can hold."""
    for outputs, inputs, gate in ((1, 16, None), (37, 75, "silu"), (70, 1100, None)):
        weight = made_up_matrix(form, 2 * outputs if gate else outputs, inputs, dtype)
        bias = torch.randn(len(weight.codes))
        packed = native.pack(weight, bias, gate)
        for num_tokens in (1, 2, 5, 13, 130):
            x = torch.randn(num_tokens, inputs)
            if dtype != torch.float32:
                x = coarsen(x)
            expected = reference.linear(x, reference.pack(weight, bias, gate))
            assert_close(native.linear(x, packed), expected, atol=2e-4, rtol=1e-4)


@forms
def test_an_outlier_costs_only_its_own_block_and_token_their_precision(native, form):
    weight = made_up_matrix(dataclasses.replace(form, reordered=False), 40, 1024, torch.bfloat16)
    x = torch.randn(9, 1024)
    x[3, 700] = 20
    error = native.linear(x, native.pack(weight)) - x @ weight.dequantize().T
    assert error.square().mean(1).sqrt().max() < 0.02  # one scale for the token would give 0.045


@pytest.mark.parametrize("codes", ["int4", "int8", "fp4"])
def test_the_largest_sums_do_not_saturate(native, codes):
    form = Form(codes, 128, torch.float32)
    extremes = {"int4": [0, 15], "int8": [0, 255], "fp4": [7, 15]}[codes]
    weight = Quantized(form, torch.bfloat16, torch.tensor(extremes).byte()[:, None].repeat(1, 256), torch.ones(2, 2))
    x = torch.tensor([[127.0, 127], [-127, -127], [127, 0], [0, -127], [127, -127]]).repeat(1, 128)
    assert_close(native.linear(x, native.pack(weight)), x @ weight.dequantize().T, atol=0, rtol=2e-6)


def test_no_pair_of_activations_saturates_the_largest_eight_bit_code(native):
    """Its products must stay 127 times those of the code for 1. Many of these pairs are at a tie between two codes."""
    codes = torch.tensor([[255], [129]]).byte().repeat(1, 2)
    packed = native.pack(Quantized(Form("int8", 64, torch.float32), torch.bfloat16, codes, torch.ones(2, 1)))
    first = torch.arange(0, 128, 0.5).repeat(200)
    x = torch.stack([first, 128 - first], 1) * torch.randn(len(first), 1)
    largest, unit = native.linear(x, packed).T
    assert_close(largest, 127 * unit, atol=0, rtol=1e-6)


@forms
def test_a_product_has_the_same_bits_in_any_batch_on_any_threads(isa, form):
    weight = made_up_matrix(form, 133, 700, torch.bfloat16)
    x = torch.randn(60, 700)
    alone = NativeKernels(1, isa)
    packed = alone.pack(weight)
    expected = torch.cat([alone.linear(token[None], packed) for token in x])
    kernels = NativeKernels(3, isa)
    packed = kernels.pack(weight)
    for num_tokens in (*range(1, 15), 60):
        assert torch.equal(kernels.linear(x[:num_tokens], packed), expected[:num_tokens])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(native, bad):
    packed = native.pack(made_up_matrix(FORMS["int4"], 40, 96, torch.bfloat16))
    x = torch.randn(3, 96)
    expected = native.linear(x, packed)
    x[1, 50] = bad
    actual = native.linear(x, packed)
    assert not actual[1].isfinite().any()
    assert torch.equal(actual[::2], expected[::2])


@forms
def test_embedding_reads_the_packed_head(native, form):
    weight = made_up_matrix(dataclasses.replace(form, reordered=False), 75, 200, torch.float32)
    tokens = torch.randperm(75)
    for kernels in (native, reference):
        assert_close(kernels.embed(kernels.pack(weight), tokens), weight.dequantize()[tokens])


@pytest.mark.parametrize("form", AT_LOAD.values(), ids=AT_LOAD)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_kernel_set_searches_out_the_same_codes(native, form, dtype):
    weight = torch.randn(70, 300) * 10 ** torch.linspace(-7, 3, 70)[:, None]
    weight[5] = 0
    weight[6, :128] = weight[6, :128].abs().max()
    actual, expected = (kernels.quantize(weight.to(dtype), form) for kernels in (native, reference))
    assert torch.equal(actual.codes, expected.codes)
    assert torch.equal(actual.scales, expected.scales)


@pytest.mark.parametrize(("name", "most"), [("int4", 0.93), ("int8", 0.97), ("fp8", 0.93)])
def test_the_search_has_less_error_than_plain_rounding_where_large_weights_count_more(name, most):
    form = AT_LOAD[name]
    groups = torch.randn(2000, form.group_size, generator=torch.Generator().manual_seed(0))
    largest = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    if name == "fp8":
        scales = largest / 448
        rounded = (groups / scales).to(FP8).float() * scales
    else:
        scales = largest / -form.middle
        rounded = (groups / scales).round().clamp(max=form.middle - 1) * scales
    searched = reference.quantize(groups, form).dequantize()

    def error(weights):
        return (groups.abs() * (weights - groups) ** 2).sum()

    assert error(searched) < most * error(rounded)


def test_fp8_kv_rounds_as_torch_does_and_saturates(native):
    kv = make_kv(1, 1, 256, FP8)
    qkv = torch.randn(30, 768) * 10 ** torch.linspace(-5, 4, 30)[:, None]
    every_value = torch.arange(127).byte().view(FP8).float()
    qkv[0, 512:638] = every_value[1:] + every_value[:-1]  # each tie, once it is divided by the scale
    batch = make_forward_batch(kv, (0, 0, [0] * 30))
    native.rope_and_store(qkv, batch, Rotary(torch.zeros(30, 256), value_scale=2.0), kv, 0)
    stored = kv.data.float()[batch.slots // 4, 0, 0, 1, batch.slots % 4]
    assert torch.equal(stored, (qkv[:, 512:] / 2).clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize(("group", "head_dim", "window"), [(3, 64, 0), (1, 128, 50), (7, 10, 0)])
def test_attention_reads_fp8_kv_as_it_would_the_same_values_in_float32(native, group, head_dim, window):
    wide = make_kv(2, 1, head_dim, torch.float32)
    narrow = dataclasses.replace(wide, data=(torch.randn(wide.data.shape) ** 3).to(FP8))
    wide.data.copy_(narrow.data)
    batch = make_forward_batch(wide, (0, 70, [0] * 20, random_tree(20)), (1, 0, [0] * 40), (2, 99, [0]))
    q = torch.randn(len(batch.tokens), 2 * group * head_dim)
    assert torch.equal(*(native.attention(q, batch, kv, 0, window) for kv in (narrow, wide)))
