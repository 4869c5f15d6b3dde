"""Cache tiers behind a GPU's pool: pages that come back are right, and what moving them costs."""

import shutil
import statistics
import time
from unittest import mock

from checks import engines
from checks.acceptance import expect_acceptance
from checks.engines import PLAIN, eagle3
from checks.judge import Judge
from checks.model import full_size, made_up
from checks.responses import generate, random_request, uneven_requests
from checks.run import Run
from pdspec.core.config import EngineConfig
from pdspec.core.request import Request, Sampling
from pdspec.engine.engine import Engine
from pdspec.tiers import reader
from tests.support.tiers import wait_until_written, with_tiers

_TIER_BYTES = 8 * 10**9
_MOST_WRITE_COST = 0.03


def check(run: Run) -> None:
    """Pages are copied out and in while other requests' steps run, and the pool holds a part of them."""
    model = made_up(run)
    context = model.sizes.prompt + 2 * model.sizes.output
    flags = f"{eagle3(model.head)} --max-total-tokens {6 * context}"
    config = engines.small_config(run, model, flags)
    requests = uneven_requests(model, 32, seed=0, logprobs=5)
    prompt_tokens = sum(request.prompt_len for request in requests)
    for name in ("host", "storage"):
        # A model of a few layers computes about as fast as it reads.
        with mock.patch.object(reader, "SLACK_SECONDS", 600), engines.start(run, _tiered(run, config, name)) as engine:
            for first in range(0, len(requests), 4):
                generate(engine, requests[first : first + 4])
                wait_until_written(engine)
            engine._pool.flush()
            responses = generate(engine, requests, at_once=8)
            (tier,) = engine.stats.tiers
        share = tier.read_tokens / prompt_tokens
        run.expect(share > 0.8 and not tier.problem, f"{name}: {share:.0%} of the prompts' tokens were read back")
        Judge(run, model).check(name, responses)
        expect_acceptance(run, name, responses)


def check_speed(run: Run) -> None:
    model = full_size(run)
    length = model.sizes.long_prompt // 8
    streams, output, rounds = (2, 8, 1) if run.rehearsal else (32, 384, 3)
    flags = f"{PLAIN} --load-format dummy --context-length {length + 512} --max-total-tokens {6 * length}"
    config = engines.serve_config(run, model.target, f"{flags} --cuda-graph-bs 1 {streams}")
    seeds = iter(range(10**6))

    def requests(count: int, prompt: int, new_tokens: int) -> list[Request]:
        vocab_size = model.config.vocab_size
        return [random_request(vocab_size, prompt, next(seeds), Sampling(new_tokens)) for _ in range(count)]

    decoding = {}
    for name in ("no tier", "host", "storage"):
        with engines.start(run, _tiered(run, config, name)) as engine:
            generate(engine, requests(streams, 32, 8))
            decoding[name] = min(_seconds(engine, requests(streams, 32, output)) for _ in range(rounds))
            run.figure(f"{name}: {streams} streams", streams * output / decoding[name], "tokens a second")
            cold, again = [], []
            for _ in range(rounds + 1):
                prompt = requests(1, length + 1, 1)
                cold.append(_seconds(engine, prompt))
                if engine.stats.tiers:
                    wait_until_written(engine)
                engine._pool.flush()
                again.append(_seconds(engine, prompt))
            run.figure(f"{name}: a new prompt of {length} tokens", 1e3 * statistics.median(cold[1:]), "ms")
            run.figure(f"{name}: the same, once the pool has lost it", 1e3 * statistics.median(again[1:]), "ms")
    for name in ("host", "storage"):
        cost = decoding[name] / decoding["no tier"] - 1
        if run.rehearsal:
            run.expect(decoding[name] > 0, f"{name} was timed; a rehearsal has no target")
        else:
            run.expect(
                cost < _MOST_WRITE_COST, f"{name}: writing costs decoding {cost:.1%}, for {_MOST_WRITE_COST:.0%}"
            )


def _tiered(run: Run, config: EngineConfig, name: str) -> EngineConfig:
    folder = run.scratch / "tier"
    shutil.rmtree(folder, ignore_errors=True)
    size = _TIER_BYTES // 100 if run.rehearsal else _TIER_BYTES
    tiered: EngineConfig = with_tiers(config, folder if name == "storage" else None, size, host=name == "host")
    return tiered


def _seconds(engine: Engine, requests: list[Request]) -> float:
    began = time.perf_counter()
    generate(engine, requests)
    return time.perf_counter() - began
