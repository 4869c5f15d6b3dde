import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pdspec import _kernels
from pdspec.device.batch import LogitsProcessors, SamplingTensors
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels

SETTINGS = [(1, 0, 1, 0), (0.6, 0, 1, 0), (1.3, 5, 1, 0), (1, 0, 0.7, 0), (1, 0, 1, 0.2), (0.8, 9, 0.9, 0.05)]


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return NativeKernels(2, request.param)


def sampling_params(setting, rows, seeds=None, positions=None):
    seeds = torch.randint(-(2**63), 2**63 - 1, [rows]) if seeds is None else seeds
    positions = torch.randint(0, 100_000, [rows]) if positions is None else positions
    return SamplingTensors(torch.tensor([setting] * rows, dtype=torch.float32), seeds, positions)


@pytest.mark.parametrize("setting", [(0, 0, 1, 0), (1, 2000, 0, 0), (1e-6, 0, 1, 1), *SETTINGS], ids=str)
def test_both_kernel_sets_sample_the_same_tokens(native, setting):
    logits = torch.randn(200, 1003) * 3
    params = sampling_params(setting, 200)
    assert torch.equal(native.sample(logits, params), ReferenceKernels().sample(logits, params))
    tokens, logprobs = native.topk(logits, params, 4)
    expected_tokens, expected_logprobs = ReferenceKernels().topk(logits, params, 4)
    assert torch.equal(tokens, expected_tokens)
    assert_close(logprobs, expected_logprobs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vary", ["seeds", "positions"])
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_frequencies_fit_the_distribution_of_transformers(native, setting, vary):
    rows = 40_000
    logits = torch.randn(1, 23) * 1.5
    temperature, top_k, top_p, min_p = setting
    expected = logits
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 23),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    expected = expected.softmax(1)[0] * rows

    counters = {"seeds": torch.full([rows], 7), "positions": torch.full([rows], 7)} | {vary: torch.arange(rows)}
    counts = native.sample(logits.repeat(rows, 1), sampling_params(setting, rows, **counters)).bincount(minlength=23)
    assert not counts[expected == 0].any()
    chi_squared = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_squared < 60  # with 22 degrees of freedom, a correct sampler exceeds it once in 40,000


def test_a_long_tail_keeps_its_mass(native):
    logits = torch.zeros(1, 20_001)
    logits[0, 0] = torch.tensor(20_000.0).log()
    tokens = native.sample(logits.repeat(2000, 1), sampling_params((1, 0, 1, 0), 2000))
    assert 900 < (tokens > 0).sum() < 1100


def test_nan_logits_give_valid_ids(native):
    tokens, _ = native.topk(torch.full((2, 50), torch.nan), sampling_params((1, 3, 0.5, 0), 2), 3)
    assert ((tokens >= 0) & (tokens < 50)).all()


def test_small_biases_and_penalties_keep_the_references_bits_in_any_batch(native):
    logits = (8 * torch.randn(5, 70)).bfloat16()
    processors = LogitsProcessors(
        *torch.tensor([[0, 0, 1, 2, 2], [0, 1, 1, 0, 1], [0, 1, 1, 0, 0]]),
        torch.tensor([[1, 1.001, 0.002, -0.003], [0, 9, 9, 9], [1, 1, 0, 0]]),
        torch.full((3, 70), 0.002),
        torch.randint(0, 6, (3, 70), dtype=torch.int32),
        torch.randint(-(2**31), 2**31, (3, 2, 3), dtype=torch.int32),
        torch.tensor([[9, 5]] * 3),
        torch.tensor([[1, 3]] * 3),
    )
    adjusted = native.adjust(logits.float(), processors)
    assert torch.equal(adjusted, ReferenceKernels().adjust(logits, processors))
    assert (adjusted[3:] > logits[3:]).all()
    for row in torch.arange(5)[:, None]:
        alone = processors._replace(
            req_indices=processors.req_indices[row], nodes=processors.nodes[row], masked=processors.masked[row]
        )
        assert torch.equal(native.adjust(logits[row].float(), alone), adjusted[row])
