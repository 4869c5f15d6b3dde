"""Conversations that the pool has forgotten come back from the tiers, with the same tokens and the same acceptance."""

import dataclasses
import random

import pytest

from pdspec.core import messages as m
from pdspec.core.config import DraftConfig, ModelSource, NgramConfig, SpeculationConfig, TreeShape
from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from pdspec.kernels.native import NativeKernels
from pdspec.tiers import setup
from tests.conformance import cases
from tests.support import checkpoints
from tests.support.client import random_prompt
from tests.support.offline import await_event, joined, small_config, start, steps_of, with_device
from tests.support.tiers import files_in, wait_until_written, with_tiers

# Dense, latent, hybrid and windowed, each with a draft.
KINDS = ["eagle", "deepseek-v3", "qwen3-next", "gemma3"]
CHATS = 6
POOL_TOKENS = 160  # under two of them


def engine_of(config):
    engine, loaded = start(config, NativeKernels(1))
    loaded.pool[1:].fill_(0xFF)
    return engine


def request(tokens, seed=0, **fields):
    return Request(tuple(tokens), len(tokens), Sampling(36, temperature=100.0, seed=seed), **fields)


def cached_tokens(engine, request):
    first, *_ = offline.generate(engine, [("0", request)])
    return first.cached_tokens


@pytest.fixture(scope="module", params=KINDS)
def written(request, tmp_path_factory):
    return cases.write(request.param, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def turns(written):
    """Two for each chat, and the steps of each turn with no cache at all."""
    engine = engine_of(written.config(tree=True, prefix_cache=False))
    first = [request(random_prompt(40, chat), chat) for chat in range(CHATS)]
    first_steps = steps_of(engine, first)
    second = [
        request(each.tokens + response + (5, 6)) for each, response in zip(first, joined(first_steps), strict=True)
    ]
    return first, first_steps, second, steps_of(engine, second)


def take_turns(engine, requests):
    steps = []
    for each in requests:
        steps += steps_of(engine, [each])
        wait_until_written(engine)
    return steps


@pytest.mark.parametrize("tier", ["host", "folder"])
def test_later_turns_are_read_back(written, turns, tier, tmp_path):
    first, first_steps, second, second_steps = turns
    config = written.config(tree=True, pool_tokens=POOL_TOKENS)
    config = with_tiers(config, size=10**8, host=True) if tier == "host" else with_tiers(config, tmp_path)
    engine = engine_of(config)
    assert take_turns(engine, first) == first_steps
    if tier == "folder":  # and a new engine
        engine = engine_of(config)
    before = engine.stats.cached_tokens
    assert take_turns(engine, second) == second_steps
    # A hybrid resumes from its last response's snapshot, and the others from their last full page.
    each = 64 if written.case.is_hybrid else 72
    assert engine.stats.cached_tokens - before == CHATS * each
    assert engine.stats.tiers[0].read_tokens > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_arrivals_aborts_and_flushes_in_a_cramped_pool_change_no_token(written, turns, overlap, tmp_path):
    first, first_steps, second, second_steps = turns
    expected = list(zip(first + second, joined(first_steps + second_steps), strict=True))
    config = with_device(written.config(tree=True, pool_tokens=POOL_TOKENS + 80, chunk_size=23), overlap=overlap)
    engine = engine_of(with_tiers(config, tmp_path, size=10**7, host=overlap))
    take_turns(engine, first)
    generator = random.Random(0)
    live = {}
    events = []
    engine.on_events = events.extend
    arrivals = [generator.choice(expected) for _ in range(14)]
    worked = True
    while arrivals or live:
        if arrivals and (not live or generator.random() < 0.2):
            each, tokens = arrivals.pop()
            live[str(len(arrivals))] = list(tokens)
            engine.submit(m.Generate(str(len(arrivals)), each))
            if len(arrivals) % 4 == 1:
                engine.turn()
                aborted = generator.choice(list(live))
                engine.submit(m.Abort(aborted))
                del live[aborted]
            if len(arrivals) == 3:
                engine.submit(m.Flush("flush"))
        worked = engine.turn(wait=not worked and bool(live))
        for event in events:
            if event.id in live:
                assert list(event.tokens) == live[event.id][: len(event.tokens)]
                del live[event.id][: len(event.tokens)]
                if event.finished:
                    assert not live.pop(event.id)
        events.clear()
    while engine.turn():
        pass
    assert engine.stats.held_pages == 0 < engine.stats.tiers[0].read_tokens


@pytest.fixture
def config(tiny, tiny_draft, tmp_path):
    config = small_config({"target": tiny, "STANDALONE": tiny_draft}, "STANDALONE", tokens=256)
    return with_tiers(config, tmp_path / "tier")


def stored(config, *requests):
    engine = engine_of(config)
    take_turns(engine, requests)
    return engine


PROMPT = request(random_prompt(65))


def test_the_folder_fills_host_memory_which_then_serves_first(config):
    stored(config, PROMPT)
    engine = stored(with_tiers(config, config.tiers.folder, 10**8, host=True), PROMPT)
    assert [tier.read_tokens for tier in engine.stats.tiers] == [0, 64]
    engine._pool.flush()
    assert cached_tokens(engine, PROMPT) == 64
    assert [tier.read_tokens for tier in engine.stats.tiers] == [64, 64]


def test_requests_with_one_prefix_read_it_once(config):
    stored(config, PROMPT)
    engine = engine_of(config)
    steps_of(engine, [request((*PROMPT.tokens, last)) for last in range(5)])
    assert (engine.stats.tiers[0].read_tokens, engine.stats.cached_tokens) == (64, 5 * 64)


def test_pages_that_an_idle_draft_never_read_say_so_and_are_replaced_once_it_has(config):
    expected = steps_of(engine_of(with_tiers(config)), [PROMPT])
    idle = engine_of(config)
    idle.speculation.enabled = False
    take_turns(idle, [PROMPT])
    assert idle._pool.draftless

    for has_gaps in (True, False):
        engine = engine_of(config)
        gaps = []
        add_request = engine._scheduler.table.add_request

        def watch(sequence, computed, draft_computed, gaps=gaps, add_request=add_request):
            gaps.append(computed - draft_computed)
            add_request(sequence, computed, draft_computed)

        engine._scheduler.table.add_request = watch
        assert take_turns(engine, [PROMPT]) == expected
        assert gaps == [64 if has_gaps else 0]


def test_a_prefix_outlives_what_follows_it_and_what_is_used_stays(config):
    system = random_prompt(32)
    small = with_tiers(config, config.tiers.folder, size=48 * entry_bytes(config))
    stored(small, *(request(system + random_prompt(30, chat)) for chat in range(6)))
    assert cached_tokens(engine_of(small), request([*system, 1])) == 32


def entry_bytes(config):
    folder = f"{config.tiers.folder}-sized"
    stored(with_tiers(config, folder), PROMPT)
    size = files_in(folder)[0].stat().st_size
    return size + -size % 4096


def test_salts_stay_apart(config):
    salted = dataclasses.replace(PROMPT, cache_salt="a")
    stored(config, salted)
    engine = engine_of(config)
    assert cached_tokens(engine, PROMPT) == 0
    assert cached_tokens(engine, dataclasses.replace(PROMPT, cache_salt="b")) == 0
    assert cached_tokens(engine, salted) == 64


def test_only_what_computes_the_same_pages_finds_them(config, tiny, tmp_path, monkeypatch):
    stored(config, PROMPT)
    other = checkpoints.save(tmp_path / "other", checkpoints.random_model(noise=0.01))

    def draft(path, tree=(3, 2, 8), ngram=None):
        return SpeculationConfig(DraftConfig("STANDALONE", ModelSource(path), TreeShape(*tree)), ngram, adaptive=False)

    def finds(kernels=None, **changes):
        engine, _ = start(dataclasses.replace(config, **changes), kernels or NativeKernels(1))
        return cached_tokens(engine, PROMPT) > 0

    scheduler = config.scheduler
    same_draft = config.speculation.draft.source.path
    assert finds(speculation=draft(same_draft, (2, 1, 3), NgramConfig()), served_name="x", kernels=NativeKernels(2))
    assert finds(scheduler=dataclasses.replace(scheduler, chunk_size=9, max_running=3), context_length=200)
    assert not finds(model=ModelSource(other))
    assert not finds(model=ModelSource(tiny, overrides='{"rms_norm_eps": 0.01}'))
    assert not finds(model=ModelSource(tiny, quantization="int8"))
    assert not finds(speculation=draft(other))
    assert not finds(speculation=SpeculationConfig())
    assert not finds(dtype="bfloat16")
    assert not finds(kv_cache_dtype="fp8_e4m3")
    assert not finds(scheduler=dataclasses.replace(scheduler, page_size=8))
    instruction_sets = NativeKernels(1)._cpu.instruction_sets()
    assert not any(finds(NativeKernels(1, each)) for each in instruction_sets[1:])
    monkeypatch.setattr(setup, "NUMERICS_VERSION", 0)
    assert not finds()


def test_a_flush_empties_every_tier(config):
    engine = stored(with_tiers(config, config.tiers.folder, 10**8, host=True), PROMPT)
    assert all(tier.written_bytes for tier in engine.stats.tiers)
    engine.submit(m.Flush("flush"))
    await_event(engine, m.Flushed)
    assert files_in(config.tiers.folder) == []
    assert [tier.used_bytes for tier in engine.stats.tiers] == [0, 0]
    assert cached_tokens(engine, PROMPT) == 0
