"""Cases for the operations on logits.

Rounding may break a near-tie either way, so a chosen token is judged by the reference's perturbed logits, not its id.
Logits lie on a grid, and each filter cuts well between two of its levels, so rounding cannot change what is kept.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pdspec.core.request import MAX_TOP_LOGPROBS
from pdspec.device.batch import LogitsProcessors, SamplingTensors
from pdspec.kernels.reference.sampler import perturb
from pdspec.runner.check.trial import Comparison, Trial, largest_difference

_LEVEL = 1 / 16  # from -16 to 16, each multiple of it is a value of every dtype
_LOGPROB_TOLERANCE = 2**-6  # float32 leaves one about 1e-5 out


def adjust(trial: Trial) -> Iterator[Comparison]:
    """Request 0 has penalties and a bias, and request 1 has none. Each has rows with and without a mask."""
    vocab = trial.sizes.target.vocab_size
    nodes = trial.sizes.nodes
    last = nodes - 1
    processors = LogitsProcessors(
        req_indices=torch.tensor([0, 0, 1, 1]),
        nodes=torch.tensor([last, last // 2, last, 0]),
        masked=torch.tensor([0, 1, 1, 0]),
        penalties=torch.tensor([[1, 1.5, 1.5, -2], [0, 9, 9, 9]]),
        biases=trial.normal(2, vocab, dtype=torch.float32),
        counts=trial.integers(0, 6, 2, vocab).int(),
        masks=trial.integers(-(2**31), 2**31, 2, nodes, -(-vocab // 32)).int(),
        tree_tokens=trial.integers(0, vocab, 2, nodes),
        tree_masks=torch.tensor([trial.tree(nodes)[1] for _ in range(2)]),
    )
    yield trial.compare(f"{vocab} logits", "adjust", trial.normal(4, vocab), processors)


def gather_logprobs(trial: Trial) -> Iterator[Comparison]:
    vocab = trial.sizes.target.vocab_size
    if vocab < MAX_TOP_LOGPROBS:
        return
    counts = [MAX_TOP_LOGPROBS, -1, 0, 3]
    temperatures = torch.tensor([1, 1, 2, 0.7])
    wanted = torch.stack([torch.tensor(counts).float(), temperatures], 1)
    logits = trial.normal(len(counts), vocab, scale=3)
    tokens = torch.tensor([vocab - 1, 1, 0, vocab // 2])
    actual = trial.run("gather_logprobs", logits, tokens, wanted)
    expected = trial.reference.gather_logprobs(logits, tokens, wanted)
    logprobs = logits.float().log_softmax(1)
    for row, count in enumerate(counts):
        if count >= 0:
            best = actual[row, 1 + MAX_TOP_LOGPROBS :][:count].long()
            error = _logprob_error(actual[row, : 1 + count], expected[row, : 1 + count])
            if count:
                error = max(error, _choice_error(best[None], logprobs[row, None]))
            yield Comparison(f"the top {count} logprobs of {vocab} logits", error)


def sample(trial: Trial) -> Iterator[Comparison]:
    vocab = trial.sizes.target.vocab_size
    names, logits, sampling_params = _sampling_params(trial, vocab, 8 if trial.thorough else 2)
    scores = perturb(logits, sampling_params)
    for dtype in dict.fromkeys([logits.dtype, torch.float32]):  # as they leave the model, and as `adjust` leaves them
        tokens = trial.run("sample", logits.to(dtype), sampling_params)
        for name, chosen, own in zip(names, tokens.chunk(len(names)), scores.chunk(len(names)), strict=True):
            yield Comparison(f"{name}, of {vocab} logits in {dtype}", _choice_error(chosen[:, None], own))


def topk(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    if not sizes.tree:
        return
    target_vocab = sizes.target.vocab_size
    vocab = target_vocab
    if sizes.draft:
        vocab = min(sizes.draft.logit_columns, target_vocab)
    count = min(sizes.tree.topk, vocab)
    ids = None
    if sizes.draft and sizes.draft.maps_tokens:
        ids = trial.permutation(target_vocab)[:vocab].int()
    _, logits, sampling_params = _sampling_params(trial, vocab, 2 if trial.thorough else 1)
    tokens, logprobs = trial.run("topk", logits, sampling_params, count, ids)

    all_tokens, all_logprobs = trial.reference.topk(logits, sampling_params, vocab, ids)
    by_token = torch.full((len(logits), target_vocab), -torch.inf).scatter_(1, all_tokens, all_logprobs)
    error = max(_choice_error(tokens, by_token), _logprob_error(logprobs, all_logprobs[:, :count]))
    yield Comparison(f"the best {count} of {vocab} logits", error)


def _sampling_params(trial: Trial, vocab: int, each: int) -> tuple[list[str], Tensor, SamplingTensors]:
    """The names of some settings, and `each` rows for each. The filters are tight, so that ignoring one shows."""
    values = (trial.normal(vocab, scale=2, dtype=torch.float32).clamp(-8, 7) / _LEVEL).round() * _LEVEL
    values[0] = 7.5  # the best
    values[vocab // 3 : vocab // 3 + vocab // 8] = -torch.inf  # as a mask leaves them
    settings = {
        "greedy": [0, 0, 1, 0],
        "temperature": [0.7, 0, 1, 0],
        "top-k": [4, 5, 1, 0],
        "top-p": [3, 0, _safe_top_p(values, 3, vocab), 0],
        "min-p": [4, 0, 1, _safe_min_p(4, levels=40)],
        "all filters": [2, 50, _safe_top_p(values, 2, 50), _safe_min_p(2, levels=90)],
    }
    count = each * len(settings)
    # The best logit moves from the last column to the first. In odd rows all logits are negative.
    shifts = torch.linspace(vocab - 1, 0, count).long().tolist()
    logits = torch.stack([values.roll(shift) - 8 * (row % 2) for row, shift in enumerate(shifts)])
    sampling_params = SamplingTensors(
        settings=torch.tensor(list(settings.values())).repeat_interleave(each, 0),
        seeds=trial.integers(-(2**63), 2**63 - 1, count),
        positions=trial.integers(0, trial.sizes.context_length, count),
    )
    return list(settings), logits.to(trial.activations), sampling_params


def _safe_top_p(values: Tensor, temperature: float, top_k: int) -> float:
    """The middle of the heaviest level in the best fifth of the mass. Of 250 levels, it weighs at least 1 in 1,250."""
    levels, counts = (each.flip(0) for each in values.unique(return_counts=True))
    kept = counts.cumsum(0) - counts < top_k
    masses = (levels.double() / temperature).exp() * counts * kept
    masses /= masses.sum()
    before = masses.cumsum(0) - masses
    level = (masses * (before < 0.2)).argmax()
    return float(before[level] + masses[level] / 2)


def _safe_min_p(temperature: float, levels: int) -> float:
    return math.exp(-(levels + 0.5) * _LEVEL / temperature)


def _choice_error(tokens: Tensor, scores: Tensor) -> float:
    """How far `tokens`, [rows, count], fall short of each row's best under the reference's `scores`, [rows, vocab]."""
    repeated = (tokens.sort(1).values.diff(dim=1) == 0).any()
    if repeated or tokens.min() < 0 or tokens.max() >= scores.shape[1]:
        return math.inf
    return _logprob_error(scores.gather(1, tokens), scores.topk(tokens.shape[1]).values)


def _logprob_error(actual: Tensor, expected: Tensor) -> float:
    return largest_difference(actual, expected) / _LOGPROB_TOLERANCE
