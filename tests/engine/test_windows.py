"""Windows free their pages, and no token changes. Each expectation comes from an engine that keeps every page."""

import contextlib
import dataclasses

import pytest

from pdspec.cache.grouping import one_table
from pdspec.cache.spec import Paged
from pdspec.core import messages as m
from pdspec.core.errors import ConfigError
from pdspec.core.request import Request, Sampling
from pdspec.core.step import Phase
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.causal_lm import CausalLM
from pdspec.runner import sizes
from pdspec.runner.graphs import buckets
from pdspec.runner.load import load_runner
from tests.support import heads, tape
from tests.support.checkpoints import random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, fixed_tree, make_config, split
from tests.support.offline import NO_TEXT, await_event, start, with_device

WINDOW = 32
PAGE_SIZE = 4
FLAGS = f"--page-size {PAGE_SIZE} --chunked-prefill-size 24 --max-running-requests 8"
LAYER_TYPES = (["sliding_attention"] * 5 + ["full_attention"]) * 2
SHARED = random_prompt(90)
PROMPTS = [SHARED[: 90 * (i % 2)] + random_prompt(length, i) for i, length in enumerate([1, 3, 31, 6, 33, 40, 100, 7])]
# So hot that a draft model, which shares the sampler's noise, is often right.
REQUESTS = [
    Request(tuple(prompt), len(prompt), Sampling(45, temperature=[0.0, 12.0][i > 0], seed=i, logprobs=0))
    for i, prompt in enumerate(PROMPTS)
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    mixed = random_model(
        "qwen2", num_hidden_layers=12, use_sliding_window=True, sliding_window=WINDOW, layer_types=LAYER_TYPES
    )
    head = heads.random_tensors(heads.LAYER, "midlayer", True, draft_vocab=heads.VOCAB)
    head_config = {"draft_vocab_size": heads.VOCAB, "eagle_aux_hidden_state_layer_ids": [1, 2, 4]}
    return {
        "mixed": save(folder / "mixed", mixed),
        "windowed": save(folder / "windowed", random_model("mistral", num_hidden_layers=6, sliding_window=WINDOW)),
        "standalone": save(folder / "draft", random_model("mistral", num_hidden_layers=1, sliding_window=7)),
        "eagle": heads.save_head(folder / "head", heads.LAYER | head_config, head),
    }


def flags_for(models, drafter):
    return f"{FLAGS} {fixed_tree(models[drafter]) if drafter else PLAIN}"


def keep_every_page(patch):
    patch.setattr(sizes, "group_layers", lambda kinds, page_size, *_: one_table(len(kinds), page_size))


def poison_reused_pages(engine, loaded):
    """Fills with NaN each page that nobody holds or caches, and each that is given out again."""
    pool = engine._scheduler.pool
    release = pool.release
    evict = pool._evict

    def release_and_poison(pages):
        release(pages)
        loaded.pool[list(set(pages) & set(pool._free))] = 255

    def evict_and_poison():
        page = evict()
        loaded.pool[page] = 255
        return page

    pool.release = release_and_poison
    pool._evict = evict_and_poison


def run(config, requests=REQUESTS, kernels=None, record=None):
    """The engine's stats, and each request's steps."""
    engine, loaded = start(config, kernels or NativeKernels(1), record)
    poison_reused_pages(engine, loaded)
    steps = [[] for _ in requests]
    with contextlib.closing(engine):
        for event in offline.generate(engine, ((str(i), request) for i, request in enumerate(requests))):
            steps[int(event.id)].append(event)
        while engine.turn():
            pass
    assert engine.stats.held_pages == 0
    assert not record or loaded.runner.graphs.replays
    return engine.stats, steps


def tokens_by_step(steps):
    return [[step.tokens for step in each] for each in steps]


def logprobs(steps):
    """They name their tokens, and show a change in the last bit of the logits."""
    return [[logprob for step in each for logprob in step.token_logprobs] for each in steps]


@pytest.fixture(scope="module", params=["mixed", "mixed eagle", "mixed standalone", "windowed", "windowed eagle"])
def case(request, models):
    """A model, its flags, and its steps where it keeps every page."""
    name, _, drafter = request.param.partition(" ")
    flags = flags_for(models, drafter)
    config = make_config(models[name], flags)
    assert sizes.Sizes.read(config, NativeKernels(1)).tables.frees_pages
    with pytest.MonkeyPatch.context() as patch:
        keep_every_page(patch)
        _, steps = run(config)
    assert not drafter or any(len(step.tokens) > 2 for each in steps for step in each)
    return models[name], flags, steps


def test_batched_chunked_and_cached(case, caplog):
    model, flags, expected = case
    stats, steps = run(with_device(make_config(model, flags), overlap=True))
    assert logprobs(steps) == logprobs(expected)
    assert tokens_by_step(steps) == tokens_by_step(expected)
    assert stats.cached_tokens >= 2 * 88
    assert "fast path" not in caplog.text


def test_preempted_in_a_pool_smaller_than_a_request(case):
    model, flags, expected = case
    chosen = [0, 0, 0, 0, 2, 6, 5, 1]  # the short prompts are admitted together, and then outgrow the pool
    stats, steps = run(make_config(model, f"{flags} --max-total-tokens 120"), [REQUESTS[i] for i in chosen])
    assert REQUESTS[5].max_len > 120
    assert logprobs(steps) == logprobs(expected[i] for i in chosen)
    assert stats.preemptions


def test_split_with_only_live_pages_crossing(case):
    model, flags, expected = case
    bodies = [
        generate_body(list(each.tokens), 45, temperature=each.sampling.temperature, sampling_seed=each.sampling.seed)
        for each in REQUESTS
    ]
    reads = []
    with split(model, flags) as cluster:
        tables = cluster.engines[1]._scheduler.tables
        cluster.intercept_reads(lambda read, pool, local: (reads.extend(local), read()))
        responses = [cluster.ok("/generate", bodies[6])]
        sliding = sum(kind.name != "full" for kind in tables.kinds)
        assert len(reads) == (tables.count - sliding) * 100 // PAGE_SIZE + sliding * (WINDOW // PAGE_SIZE + 1)
        responses += cluster.all_at_once(bodies) + cluster.all_at_once(bodies)
        assert cluster.total("handoff_failures") == 0
    for response, steps in zip(responses, [expected[6], *expected, *expected], strict=True):
        assert response["output_ids"] == [token for step in steps for token in step.tokens]
        assert response["meta_info"]["spec_verify_ct"] == len(steps) - 1


def test_a_cached_prefix_resumes_with_the_first_token_of_its_window(models, monkeypatch):
    """With pages of one token, no rounding hides a window that is one too short."""
    config = make_config(models["windowed"], f"{flags_for(models, None)} --page-size 1")
    stats, steps = run(config, REQUESTS[1:4:2])
    keep_every_page(monkeypatch)
    _, expected = run(config, REQUESTS[1:4:2])
    assert stats.cached_tokens > WINDOW
    assert logprobs(steps) == logprobs(expected)


def test_graphs_find_each_tables_slots(models, monkeypatch):
    def few_buckets(*args):
        return [shape for shape in buckets(*args) if shape.phase is Phase.DECODE and not shape.options]

    monkeypatch.setattr("pdspec.runner.load.buckets", few_buckets)
    flags = f"{flags_for(models, 'eagle')} --max-running-requests 2 --context-length 64 --dtype float32"
    config = with_device(make_config(models["windowed"], flags), graph_sizes=(2,))
    requests = [dataclasses.replace(each, sampling=Sampling(16, temperature=12.0)) for each in REQUESTS[2:5:2]]
    _, expected = run(config, requests)
    _, steps = run(config, requests, ReferenceKernels(), tape.record)
    assert tokens_by_step(steps) == tokens_by_step(expected)


def most_bytes_held(config, request):
    engine, loaded = start(config, NativeKernels(1))
    pool = engine._scheduler.pool
    acquire = pool.acquire
    held = []
    pool.acquire = lambda *args, **options: (acquire(*args, **options), held.append(pool.held))[0]
    with contextlib.closing(engine):
        tokens = [event.tokens for event in offline.generate(engine, [("", request)])]
    return max(held) * loaded.sizes.page_bytes, tokens


@pytest.mark.parametrize("prompt_len", [1, 10 * WINDOW - 1], ids=["decode", "prefill"])
@pytest.mark.parametrize(("name", "full_share"), [("mixed", 1 / 6), ("windowed", 0)])
def test_at_ten_windows_the_windowed_layers_hold_one_and_a_step(models, monkeypatch, name, full_share, prompt_len):
    length = 10 * WINDOW
    config = make_config(models[name], f"{flags_for(models, None)} --max-total-tokens {length}")
    request = Request(tuple(random_prompt(prompt_len)), prompt_len, Sampling(length - prompt_len))
    held, tokens = most_bytes_held(config, request)
    keep_every_page(monkeypatch)
    held_before, expected = most_bytes_held(config, request)
    assert tokens == expected
    windowed_share = (WINDOW + 24 + PAGE_SIZE) / length
    assert held / held_before <= full_share + (1 - full_share) * windowed_share


@pytest.fixture
def pair(models):
    flags = f"{flags_for(models, None)} --disaggregation-transfer-backend zmq"
    prefill, decode = (
        build_engine(make_config(models["mixed"], flags, role), NO_TEXT) for role in ("prefill", "decode")
    )
    with contextlib.closing(prefill), contextlib.closing(decode):
        yield prefill, decode


def test_a_kv_transfer_that_lacks_a_live_page_is_not_trusted(pair):
    prefill, decode = pair
    request = REQUESTS[1]
    pages = [0] + [1] * (decode._scheduler.tables.count * -(-request.prompt_len // PAGE_SIZE) - 1)
    decode.submit(m.Reserve("a", request))
    await_event(decode, m.Reserved)
    decode.submit(m.Pull("a", m.KvTransfer(prefill.info.endpoint, 0, tuple(pages), first_token=1)))
    assert "lacks some of pages" in await_event(decode, m.Pulled).error


def test_a_preempted_prompt_gives_up_its_lease(pair):
    prefill, _ = pair
    pool = prefill._scheduler.pool
    for id, length in (("a", 480), ("b", 200)):
        prefill.submit(m.Prefill(id, Request(tuple(random_prompt(length, length)), length, Sampling(5))))
        await_event(prefill, m.Leased)
    pool.acquire(pool.available)  # as a stuck peer's lease would
    while prefill.turn():
        pass
    assert prefill.stats.preemptions == 1
    assert [prefill._sender.leases.end(id) for id in "ab"] == [True, False]


def test_the_fingerprint_names_the_tables_and_not_the_context_length(models, monkeypatch):
    def page_layout(flags=""):
        with contextlib.closing(
            start(make_config(models["windowed"], f"{PLAIN} {flags}"), NativeKernels(1))[0]
        ) as engine:
            return engine.info.fingerprint.page_layout

    sliding = page_layout()
    assert page_layout(f"--context-length {WINDOW}") == sliding
    keep_every_page(monkeypatch)
    assert page_layout() != sliding


def test_the_launch_check_passes_and_the_trainer_keeps_every_page(models):
    config = make_config(models["mixed"], flags_for(models, "eagle"))
    loaded = load_runner(config, NativeKernels(1))
    assert not loaded.fallbacks and not loaded.pool[1:].any()
    assert not load(make_config(models["windowed"]), aux_layers=(1, 2, 3)).sizes.tables.frees_pages


def test_layers_of_different_kv_shapes_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(CausalLM, "cache_specs", lambda self: [Paged(2, 16), Paged(1, 16)])
    with pytest.raises(ConfigError, match="target model's layers differ in their KV heads"):
        sizes.Sizes.read(make_config(tiny), NativeKernels(1))
