"""Each Triton kernel against the reference."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.rope_config import RopeConfig
from pdspec.device.batch import Candidates, ForwardBatch, LogitsProcessors, SamplingTensors
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.reference import ReferenceKernels
from pdspec.kernels.reference.sampler import perturb
from pdspec.layers.rope import rope_table
from pdspec.runner.check import index_cases
from pdspec.runner.check.trial import Trial
from pdspec.runner.sizes import Sizes
from tests.support.offline import longest_step, make_requests, small_config, start, steps_of
from tests.support.strided import through_every_kernel
from tests.support.tensors import free_pages_before_windows, make_forward_batch, make_kv, random_tree

# The interpreter computes both sides of each `where`, and NumPy warns about the side that is thrown away.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 3e-5}


@pytest.fixture
def both(triton_kernels, device):
    torch.manual_seed(0)
    return triton_kernels, ReferenceKernels(device)


def on_device(batch, device, runs=0):
    return ForwardBatch(*(tensor.to(device) for tensor in batch.tensors), runs)


def close(actual, expected, dtype):
    assert_close(actual.float(), expected.float(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@dtypes
def test_norm_and_residual(both, device, dtype):
    x, add = torch.randn(2, 5, 577).to(device, dtype)
    weight = torch.randn(577, device=device)
    residuals = [x.clone(), x.clone()]
    close(*(k.rms_norm(x, weight, 1e-5) for k in both), dtype)
    close(*(k.rms_norm(residual, weight, 1e-5, add) for k, residual in zip(both, residuals, strict=True)), dtype)
    close(*residuals, dtype)


@dtypes
@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_gated_product(both, device, dtype, gate):
    weight = (torch.randn(2600, 40) / 8).to(dtype)
    bias = torch.randn(2600).to(dtype)
    x = torch.randn(3, 40).to(dtype)
    close(*(k.linear(x.to(device, k.activation_dtype(dtype)), k.pack(weight, bias, gate)) for k in both), dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "group", "head_dim", "page_size", "window"),
    [
        (torch.bfloat16, 2, 4, 128, 16, 0),
        (torch.float16, 1, 3, 64, 16, 0),
        (torch.float16, 1, 1, 128, 5, 50),
        (torch.float32, 1, 2, 64, 4, 0),
        (torch.float16, 1, 7, 10, 4, 9),
    ],
    ids=str,
)
def test_rope_and_attention_on_ragged_prompts_trees_and_decodes(
    both, device, dtype, heads, group, head_dim, page_size, window
):
    host = make_kv(heads, 2, head_dim, dtype, page_size, pages_each=48)
    caches = [KvCache(host.data.to(device, copy=True), host.page_table.to(device)) for _ in both]
    norms = (*(torch.rand(2, head_dim, device=device) + 0.5), 1e-6) if group == 3 else ()
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), head_dim, 200).to(device), *norms)
    steps = [
        [(0, 0, [0] * 127), (1, 0, [0]), (2, 0, [0] * 32)],
        [(2, 32, [0]), (0, 127, [0]), (1, 1, [0])],  # the first slot of a page, and the last
        [(1, 2, [0] * 4, random_tree(4)), (2, 33, [0] * 9, random_tree(9))],
        [(2, 33, [0] * 9, random_tree(9)), (1, 2, [0] * 20), (0, 128, [0] * 64, random_tree(64))],
    ]
    for runs in steps:
        batch = on_device(make_forward_batch(host, *runs), device, len(runs))
        qkv = torch.randn(len(batch.tokens), heads * (group + 2) * head_dim).to(device, dtype)
        q, expected = (k.rope_and_store(qkv, batch, rotary, kv, 1) for k, kv in zip(both, caches, strict=True))
        close(q, expected, dtype)
        close(caches[0].data, caches[1].data, dtype)
        close(*(k.attention(q, batch, caches[0], 1, window) for k in both), dtype)


def test_keys_and_values_are_stored_alike_without_queries(both, device):
    host = make_kv(2, 1, 32, torch.bfloat16, 16)
    batch = on_device(make_forward_batch(host, (0, 3, [0] * 20)), device, 1)
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 32, 23).to(device), *torch.rand(2, 32, device=device), 1e-6)
    qkv = torch.randn(20, (4 + 2 * 2) * 32).to(device, torch.bfloat16)
    for kernels in both:
        whole, alone = (KvCache(host.data.to(device, copy=True), host.page_table.to(device)) for _ in range(2))
        kernels.rope_and_store(qkv, batch, rotary, whole, 0)
        kernels.rope_and_store(qkv[:, 4 * 32 :].contiguous(), batch, rotary, alone, 0)
        assert torch.equal(alone.data, whole.data)
        assert not torch.equal(alone.data.cpu(), host.data)


@pytest.mark.parametrize(("nodes", "window"), [(1, 0), (9, 0), (1, 700)])
def test_attention_joins_the_splits_of_long_requests_among_short_ones(both, device, nodes, window):
    from pdspec.kernels.triton.worklist import share_out

    host = make_kv(1, 1, 32, torch.float16, 16, requests=8, pages_each=90)
    kv = KvCache(host.data.normal_().to(device), host.page_table.to(device))
    lengths = [3, 1400, 0, 17, 600, 40, 1, 9]
    runs = [(req_index, length, [0] * nodes, random_tree(nodes)) for req_index, length in enumerate(lengths)]
    batch = on_device(make_forward_batch(host, *runs), device, len(runs))
    assert share_out(batch, 16, window, shares=16, least_keys=256).joins[1, 3] >= 2  # two requests are split
    q = 3 * torch.randn(len(batch.tokens), 4 * 32).to(device, torch.float16)
    close(*(k.attention(q, batch, kv, 0, window) for k in both), torch.float16)


def test_a_head_of_256_with_norms_and_a_scale_of_its_own(both, device):
    host = make_kv(1, 1, 256, torch.bfloat16)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    batch = on_device(make_forward_batch(host, (1, 0, [0] * 19)), device)
    norms = torch.rand(2, 256, device=device) + 0.5
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 256, 19).to(device), *norms, 1e-6)
    qkv = torch.randn(19, 4 * 256).to(device, torch.bfloat16)
    q, expected = (k.rope_and_store(qkv, batch, rotary, kv, 0) for k in both)
    close(q, expected, torch.bfloat16)
    close(*(k.attention(q, batch, kv, 0, window=9, scale=0.02) for k in both), torch.bfloat16)


def prompt_batch(runs, device):
    """Each run is (tokens before it, its own tokens)."""
    req_indices = torch.cat([torch.full([count], req_index) for req_index, (_, count) in enumerate(runs)]).to(device)
    prefixes = torch.cat([before + torch.arange(count) for before, count in runs]).to(device)
    return ForwardBatch(
        req_indices, prefixes, req_indices, req_indices, prefixes, torch.ones_like(req_indices), len(runs)
    )


BATCHES = {
    "one request": [(32_000, 1)],
    "one long among many": [(200, 1)] * 100 + [(32_000, 1)] + [(1000, 1)] * 155,
    "even": [(4096, 1)] * 20,
    "more than a block of tiles": [(50, 3), (9, 1)] * 300 + [(100_000, 2)],
    "a chunk beside decodes": [(32_000, 1), (0, 1030), (700, 1), (20_000, 5)],
}


@pytest.mark.parametrize("batch", BATCHES)
def test_the_work_list_covers_each_tile_once_in_even_items_on_a_fixed_grid(both, device, batch):
    from pdspec.kernels.triton.worklist import share_out

    runs = BATCHES[batch]
    shares = 66
    batch = prompt_batch(runs, device)
    work_list = share_out(batch, 4, 0, shares, least_keys=64)
    items = [tuple(item) for item in work_list.items.tolist() if any(item)]
    splits_of = {(first, end): splits for first, end, _, splits in items}

    tiles = []
    start = 0
    for _, count in runs:
        tiles += [(start + first, start + min(first + 4, count)) for first in range(0, count, 4)]
        start += count
    assert sorted(items) == [(*tile, split, splits_of[tile]) for tile in tiles for split in range(splits_of[tile])]

    keys = batch.prefixes.tolist()
    all_keys = sum(keys[first] for first, _ in tiles)
    assert max(keys[first] / splits for first, _, _, splits in items) <= 2 * (all_keys / shares + 1)

    joins = [join for join in work_list.joins.tolist() if any(join)]
    assert [(first, end) for first, end, _, _ in joins] == [tile for tile in tiles if splits_of[tile] > 1]
    for first, end, item, splits in joins:
        assert items[item : item + splits] == [(first, end, split, splits) for split in range(splits)]
        assert item + splits <= shares  # only so many have room for a part

    empty = share_out(prompt_batch([(0, count) for _, count in runs], device), 4, 0, shares, least_keys=64)
    assert [each.shape for each in empty] == [each.shape for each in work_list]


def test_attention_reads_nothing_beyond_a_request(both, device):
    host = make_kv(1, 1, 64, torch.float16, 16)
    kv = KvCache(host.data.fill_(torch.nan).to(device), host.page_table.to(device))
    batch = on_device(make_forward_batch(host, (1, 0, [0] * 19)), device)
    qkv = torch.randn(19, 192).to(device, torch.float16)
    q = both[0].rope_and_store(qkv, batch, Rotary(torch.ones(19, 64, device=device)), kv, 0)
    assert both[0].attention(q, batch, kv, 0).isfinite().all()


def test_a_work_list_serves_every_page_table_of_one_pass_and_no_later_pass(both, device, monkeypatch):
    from pdspec.kernels.triton import attention

    host = make_kv(1, 1, 16, torch.float16)
    caches = [KvCache(host.data.to(device), host.page_table.to(device, copy=True)) for _ in range(3)]
    batch = on_device(make_forward_batch(host, (0, 5, [0])), device)
    q = torch.zeros(1, 16, dtype=torch.float16, device=device)
    both[0].attention(q, batch, caches[0], 0)  # a GPU compiles every tiling here
    share_out = mock.Mock(wraps=attention.share_out)
    monkeypatch.setattr(attention, "share_out", share_out)
    for passes in (1, 2):
        for kv in caches:
            both[0].attention(q, batch._replace(slots=batch.slots.clone()), kv, 0)
        assert share_out.call_count == passes


def test_layers_with_their_own_page_tables_share_a_batch_and_may_free_pages(both, device):
    kernels, reference = both
    host = make_kv(1, 3, 32, torch.float16)
    host.data.normal_()
    host_batch = make_forward_batch(host, (0, 150, [0]), (1, 55, [0] * 9, random_tree(9)), (2, 100, [0] * 20))
    batch = on_device(host_batch, device)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    q = torch.randn(len(batch.tokens), 2 * 32).to(device, torch.float16)
    for layer, window in enumerate([20, 3, 0]):
        own = free_pages_before_windows(kv, batch, window) if window else kv
        actual = kernels.attention(q, batch._replace(slots=batch.slots + layer), own, layer, window)
        close(actual, reference.attention(q, batch, kv, layer, window), torch.float16)


def test_views_of_any_strides_are_read_and_written_through(both, device):
    actual, expected = (through_every_kernel(kernels, strided=True) for kernels in both)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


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


@pytest.mark.parametrize(("count", "num_draft_tokens"), [(5, 5), (36, 15), (300, 63)])
def test_trees_are_built_and_accepted_alike(both, device, count, num_draft_tokens):
    parents = torch.tensor([[torch.randint(0, 1 + i // 3, ()).item() for i in range(count)] for _ in range(6)])
    scores = torch.zeros(6, 1 + count)
    drops = torch.randint(0, 4, (6, count)) / 4  # with many ties
    for i in range(count):
        scores[:, 1 + i] = scores.gather(1, parents[:, i, None])[:, 0] - drops[:, i]
    scores[0, 1:] = -torch.inf
    tokens = torch.arange(1, 1 + count).repeat(6, 1)
    candidates = Candidates(*(x.contiguous().to(device) for x in (tokens, scores[:, 1:], parents)))
    assert_close(*(k.top(candidates.scores, 4) for k in both))
    built = [k.build_trees(candidates, num_draft_tokens, 20) for k in both]
    assert_close(*built)

    trees = built[1][0]
    # Each node's sample is its last child, so paths are long and take late branches.
    samples = torch.zeros_like(trees.tokens).scatter_reduce(1, trees.parents, trees.tokens, "amax")
    offered = torch.tensor([num_draft_tokens] * 3 + [num_draft_tokens // 2, 1, 0], device=device)
    actual, expected = (k.accept(trees, offered, samples) for k in both)
    assert torch.equal(actual.depth, expected.depth) and expected.depth.max() >= 1
    on_path = torch.arange(1 + num_draft_tokens, device=device) <= expected.depth[:, None]
    assert torch.equal(actual.path, expected.path * on_path)


def test_compaction_moves_paths_down_in_order(both, device):
    host = make_kv(3, 5, 96, torch.bfloat16)
    caches = [KvCache(host.data.normal_().to(device), host.page_table)]
    caches.append(KvCache(caches[0].data.clone(), host.page_table))
    source = torch.tensor([[5, 7, 8, 13], [22, 23, 26, 24]], device=device)
    destination = torch.tensor([[5, 6, 7, 8], [21, 22, 23, 24]], device=device)
    for kernels, kv in zip(both, caches, strict=True):
        kernels.copy_slots(kv, source, destination)
    assert torch.equal(caches[0].data, caches[1].data)


def test_a_model_and_its_head_generate_the_references_tokens_in_the_same_steps(both, models):
    config = small_config(models, "EAGLE3")
    actual, expected = (steps_of(start(config, kernels)[0], make_requests(3, tokens=6)) for kernels in both)
    assert actual == expected
    assert longest_step(actual) >= 3


@pytest.mark.parametrize(
    ("drafter", "tree", "max_running"),
    [("EAGLE3", (3, 3, 8), 4), ("EAGLE3", (3, 32, 64), 2), ("STANDALONE", (4, 1, 5), 3), ("EAGLE3", (1, 70, 9), 1)],
    ids=str,
)
def test_the_fused_index_arithmetic_is_the_references(both, models, monkeypatch, drafter, tree, max_running):
    from triton.language import constexpr

    from pdspec.kernels.triton import ragged

    monkeypatch.setattr(ragged, "_BLOCK", constexpr(4 if both[0].device.type == "cpu" else 256))  # so that loops repeat
    config = small_config(models, drafter, tree)
    config = dataclasses.replace(config, scheduler=dataclasses.replace(config.scheduler, max_running=max_running))
    comparisons = list(index_cases.indexing(Trial(Sizes.read(config, both[0]), both[0], thorough=True)))
    assert {"lay_out", "commit", "children", "store_trees"} <= {each.case for each in comparisons}
    assert [each for each in comparisons if each.error] == []
