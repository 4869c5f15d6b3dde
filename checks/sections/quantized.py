"""Quantised weights and FP8 KV, at Llama-3.1-8B's shapes."""

from collections.abc import Sequence
from typing import NamedTuple

from checks import engines, timing
from checks.acceptance import expect_acceptance
from checks.engines import PLAIN, eagle3
from checks.judge import Judge
from checks.model import Model, device_of, full_size, made_up
from checks.responses import generate, random_request, uneven_requests
from checks.run import Run
from pdspec.core.config import EngineConfig
from pdspec.core.request import Sampling
from pdspec.engine.device import open_kernels
from pdspec.runner.check import Sizes, check_kernels

_UNQUANTIZED = "--quantization unquant"
_SETTINGS = ("--quantization int4", "--quantization int8", "--quantization fp8 --kv-cache-dtype fp8_e4m3")
_SELF_DRAFT = "--speculative-algorithm STANDALONE --speculative-draft-model-quantization int4 --no-speculative-adaptive"
_OUTPUT_TOKENS = 128


def check(run: Run) -> None:
    """Kernels against the reference, the launch check's graphs against eager steps, and acceptance."""
    model = made_up(run)
    requests = uneven_requests(model, 16, seed=0)
    for setting in _SETTINGS:
        config = engines.small_config(run, model, f"{eagle3(model.head)} {setting}")
        kernels = open_kernels(config)
        failed = [str(result) for result in check_kernels(Sizes.read(config, kernels), kernels) if not result.passed]
        run.expect(not failed, f"{setting}: the kernels that differ from the reference are {failed}")
        with engines.start(run, config, engines.load(run, config, check=True)) as engine:
            expect_acceptance(run, f"{setting}, with a 16-bit head", generate(engine, requests))

    responses = engines.serve(run, model, _SELF_DRAFT, requests)
    Judge(run, model).check("drafted by its four-bit self", responses)
    expect_acceptance(run, "drafted by its four-bit self", responses)


def check_speed(run: Run) -> None:
    """A rehearsal's figures mean nothing."""
    model = full_size(run)
    bandwidth = timing.bandwidth(device_of(run))
    context = model.sizes.long_prompt // 256
    batch_sizes = (1,) if run.rehearsal else (1, 8, 32, 64)
    common = f"{PLAIN} --load-format dummy --context-length {context + _OUTPUT_TOKENS} --cuda-graph-bs 1 8 32 64"
    common += f" --max-total-tokens {max(batch_sizes) * (context + 2 * _OUTPUT_TOKENS)}"
    alone = {}
    for setting in (_UNQUANTIZED, *_SETTINGS):
        config = engines.serve_config(run, model.target, f"{common} {setting}")
        alone[setting] = _time_steps(run, model, config, setting, context, batch_sizes)
        share = alone[setting].weight_bytes / alone[setting].seconds / bandwidth
        run.figure(f"{setting}, batch 1, the weights' share of bandwidth", 100 * share, "%")
    for setting in _SETTINGS:
        speed_up = alone[_UNQUANTIZED].seconds / alone[setting].seconds
        if run.rehearsal:
            run.expect(speed_up > 0, f"{setting} was timed; a rehearsal has no target")
        else:
            run.expect(speed_up > 1, f"{setting} must be faster than 16 bits at batch 1, and is {speed_up:.2f} times")


class _Step(NamedTuple):
    seconds: float
    weight_bytes: int  # that it reads


def _time_steps(run: Run, model: Model, config: EngineConfig, name: str, context: int, sizes: Sequence[int]) -> _Step:
    """Returns the step of the first batch size."""
    loaded = engines.load(run, config)
    times = []
    with engines.start(run, config, loaded) as engine:
        for size in sizes:
            sampling = Sampling(_OUTPUT_TOKENS)
            requests = [random_request(model.config.vocab_size, context, seed, sampling) for seed in range(size)]
            with timing.decoding(engine, requests) as batch:
                times.append(batch.step_seconds(3 if run.rehearsal else 40))
            run.figure(f"{name}, batch {size}", 1e3 * times[-1], "ms a step")
    embedding = loaded.target.model.embed_tokens.matrix.data.nbytes
    return _Step(times[0], loaded.sizes.weight_bytes - embedding)
