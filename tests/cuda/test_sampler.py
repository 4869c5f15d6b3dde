"""Triton's sampler, filters and logits processors against the reference."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.device.batch import LogitsProcessors, SamplingTensors
from pdspec.kernels.reference.sampler import perturb
from tests.cuda.compare import close, dtypes, quiet_interpreter

pytestmark = quiet_interpreter

SETTINGS = [
    [0, 0, 1, 0],
    [1, 0, 1, 0],
    [0.7, 50, 1, 0],
    [0.6, 0, 0.9, 0],
    [1.5, 0, 1, 0.05],
    [2, 300, 0.5, 0.001],
    [1, 1, 1, 0],
    [1, 99999, 1e-9, 0],
    [1e-6, 0, 1, 0],
]


@dtypes
@pytest.mark.parametrize("vocab", [70, 5000])
def test_the_sampler_gives_the_same_tokens_and_top_k(both, device, dtype, vocab):
    logits = (3 * torch.randn(len(SETTINGS), vocab) - 8 * (torch.arange(len(SETTINGS))[:, None] % 2)).to(device, dtype)
    logits[:, 3:20] = -torch.inf
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(SETTINGS),))
    sampling_params = SamplingTensors(
        *(x.to(device) for x in (torch.tensor(SETTINGS), seeds, torch.arange(len(SETTINGS)) * 999))
    )
    ids = torch.randperm(2 * vocab)[:vocab].to(device, torch.int32)
    assert torch.equal(*(k.sample(logits, sampling_params) for k in both))
    tokens, logprobs = both[0].topk(logits, sampling_params, 4, ids)
    expected_tokens, expected_logprobs = both[1].topk(logits, sampling_params, 4, ids)
    assert torch.equal(tokens, expected_tokens)
    assert_close(logprobs, expected_logprobs, atol=1e-4, rtol=1e-4)


def kept_by_filters(logits, settings):
    from pdspec.kernels.triton import filters

    floors = filters.floors(logits, logits.amax(1), settings)
    words = (logits.float() + 0.0).view(torch.int32)
    return ((words ^ (words >> 31 & 0x7FFFFFFF)) >= floors[:, None]) & logits.isfinite()


FILTERS = [[0.6, 0, 0.9, 0], [1, 0, 0.99, 0], [0.7, 20, 0.8, 0], [1, 256, 1, 0], [3, 3000, 0.7, 0], [1, 0, 1e-9, 0]]
SPREADS = {
    "wide": lambda x: 4 * x,
    "flat": lambda x: x / 100,
    "negative": lambda x: x - 40,
    "tied": lambda x: x.round(),
    "masked": lambda x: x.masked_fill(torch.arange(x.shape[1]) % 1000 > 0, -torch.inf),
}


@pytest.mark.parametrize("spread", SPREADS)
@dtypes
def test_the_filters_keep_the_references_tokens(both, device, dtype, spread):
    logits = SPREADS[spread](torch.randn(len(FILTERS), 8500)).to(device, dtype)
    settings = torch.tensor(FILTERS, device=device)
    zeros = torch.zeros(len(FILTERS), dtype=torch.int64, device=device)
    expected = perturb(logits, SamplingTensors(settings, zeros, zeros)).isfinite()
    kept = kept_by_filters(logits, settings)
    # The reference sums in float32, so it may stop a token from the exact place, where none are tied.
    assert (kept != expected).sum(1).max() <= (dtype == torch.float32)
    if dtype == torch.bfloat16:  # as happens when another request of the batch has a penalty
        assert torch.equal(kept_by_filters(logits.float(), settings), kept)


def test_top_p_reads_16_bit_logits_at_most_twice(both, device, monkeypatch):
    from pdspec.kernels.triton import filters

    if device.type == "cuda":
        pytest.skip("passes are counted under the interpreter")
    passes = []
    fill = filters._fill
    monkeypatch.setattr(filters, "_fill", lambda *arguments: passes.append(0) or fill(*arguments))
    kept_by_filters(torch.randn(1, 3000).bfloat16(), torch.tensor([[0.6, 0, 0.9, 0]]))
    assert len(passes) == 2


@dtypes
def test_bias_penalties_masks_and_logprobs(both, device, dtype):
    vocab = 2100
    logits = (3 * torch.randn(5, 2100)).to(device, dtype)
    processors = LogitsProcessors(
        *torch.tensor([[0, 0, 1, 1, 2], [0, 3, 2, 0, 3], [0, 1, 1, 0, 0]]),
        torch.tensor([[1, 1.3, 0.4, -0.7], [0, 9, 9, 9], [1, 1, 2, 0]]),
        torch.randn(3, vocab),
        torch.randint(0, 6, (3, vocab), dtype=torch.int32),
        torch.randint(-(2**31), 2**31, (3, 4, 66), dtype=torch.int32),
        torch.tensor([[9, 2070, 5, 2070]] * 3),
        torch.tensor([[1, 3, 5, 11]] * 3),
    )
    processors = LogitsProcessors(*(tensor.to(device) for tensor in processors))
    close(*(k.adjust(logits, processors) for k in both), torch.float32)
    tokens = torch.tensor([0, 5, 2099, 7, 7], device=device)
    wanted = torch.tensor([[20, 1], [3, 0.3], [0, 2], [1, 1], [-1, 1]], device=device)
    actual, expected = (k.gather_logprobs(logits, tokens, wanted) for k in both)
    for row, count in enumerate(wanted[:4, 0].int().tolist()):
        close(actual[row, : 1 + count], expected[row, : 1 + count], torch.float32)
        best = actual[row, 21 : 21 + count].long()
        assert torch.equal(logits[row, best], logits[row].topk(count).values) and len(best.unique()) == count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_small_bias_or_penalty_breaks_a_tie_between_large_logits(both, device, dtype):
    logits = torch.zeros(2, 70, device=device, dtype=dtype)
    logits[:, [5, 9]] = 24  # where bfloat16's values are 0.125 apart, and float16's 0.016
    biases = torch.zeros(2, 70)
    biases[0, 9] = 0.002
    counts = torch.zeros(2, 70, dtype=torch.int32)
    counts[1, 5] = 2
    zeros = torch.zeros(2, dtype=torch.int64)
    penalties = torch.tensor([[1, 1, 0, 0], [1, 1, 0.002, 0]])
    masks = torch.zeros(2, 1, 3, dtype=torch.int32)
    processors = LogitsProcessors(
        torch.arange(2), zeros, zeros, penalties, biases, counts, masks, zeros[:, None], zeros[:, None] + 1
    )
    greedy = SamplingTensors(torch.zeros(2, 4, device=device), zeros.to(device), zeros.to(device))
    for kernels in both:
        adjusted = kernels.adjust(logits, LogitsProcessors(*(tensor.to(device) for tensor in processors)))
        assert kernels.sample(adjusted, greedy).tolist() == [9, 9]


def test_broken_logits_still_give_a_token_of_the_vocabulary(both, device):
    logits = torch.tensor([[torch.nan], [-torch.nan], [-torch.inf], [torch.inf]], device=device).repeat(1, 70)
    for settings in SETTINGS[:2] + SETTINGS[5:6]:
        zeros = torch.zeros(4, dtype=torch.int64, device=device)
        sampling_params = SamplingTensors(torch.tensor([settings] * 4, device=device).float(), zeros, zeros)
        tokens, _ = both[0].topk(logits, sampling_params, 2)
        assert tokens.min() >= 0 and tokens.max() < 70
