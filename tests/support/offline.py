"""Engines with no server around them, on any kernel set."""

import dataclasses

from pdspec.core.config import (
    DeviceConfig,
    DraftConfig,
    EngineConfig,
    MemoryConfig,
    ModelSource,
    SchedulerConfig,
    SpeculationConfig,
    TreeShape,
)
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.engine import offline
from pdspec.engine.build import build_engine
from pdspec.runner.load import load_runner
from tests.support.client import random_prompt

NO_TEXT = TextAssets("", "", "", (), "")


def small_config(models, drafter=None, tree=(3, 2, 8), tokens=1024, **device):
    draft = DraftConfig(drafter, ModelSource(models[drafter]), TreeShape(*tree)) if drafter else None
    return EngineConfig(
        ModelSource(models["target"]),
        dtype="float32",
        device=DeviceConfig(**device),
        speculation=SpeculationConfig(draft, adaptive=False),
        scheduler=SchedulerConfig(page_size=4, max_running=16, chunk_size=40),
        memory=MemoryConfig(max_tokens=tokens),
    )


def with_device(config, **device):
    return dataclasses.replace(config, device=dataclasses.replace(config.device, **device))


def start(config, kernels, record=None, check=False):
    """Without the launch check, which would put a sound path in the place of the one under test."""
    loaded = load_runner(config, kernels, record=record, check=check)
    return build_engine(config, NO_TEXT, loaded), loaded


def make_requests(count, tokens=12, seed=0):
    """Of many lengths; greedy, hot, and filtered."""
    kinds = [{"temperature": 20.0}, {}, {"temperature": 9.0, "top_k": 200, "top_p": 0.98, "min_p": 0.01}]
    prompts = [random_prompt(1 + (7 * i + seed) % 19, seed) for i in range(count)]
    return [
        Request(tuple(prompt), len(prompt), Sampling(tokens + i % 4, seed=i - 1, **kinds[i % 3]))
        for i, prompt in enumerate(prompts)
    ]


def steps_of(engine, requests):
    """For each request, the tokens of each of its steps: the response and its acceptance in one."""
    steps = [[] for _ in requests]
    for event in offline.generate(engine, ((str(i), request) for i, request in enumerate(requests))):
        steps[int(event.id)].append(event.tokens)
    while engine.turn():
        pass
    assert engine.stats.held_pages == 0
    return steps


def await_event(engine, kind):
    events = []
    engine.on_events = events.extend
    while not (event := next((event for event in events if isinstance(event, kind)), None)):
        engine.turn()
    return event


def joined(steps):
    return [sum(each, ()) for each in steps]


def longest_step(steps):
    return max(len(tokens) for each in steps for tokens in each)
