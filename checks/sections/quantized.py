"""Quantised weights and FP8 KV, at Llama-3.1-8B's shapes."""

from checks import engines, timing
from checks.acceptance import expect_acceptance
from checks.engines import PLAIN, eagle3
from checks.judge import Judge
from checks.model import device_of, full_size, made_up
from checks.responses import generate, random_request, uneven_requests
from checks.run import Run
from pdspec.core.request import Sampling
from pdspec.engine.device import open_kernels
from pdspec.runner.check import Sizes, check_kernels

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
        for result in check_kernels(Sizes.read(config, kernels), kernels):
            run.expect(result.passed, f"{setting}: {result}")
        with engines.start(run, config, engines.load(run, config, check=True)) as engine:
            expect_acceptance(run, f"{setting}, with a 16-bit head", generate(engine, requests))

    responses = engines.serve(run, model, _SELF_DRAFT, requests)
    Judge(run, model).check("drafted by its four-bit self", responses)
    expect_acceptance(run, "drafted by its four-bit self", responses)


def check_speed(run: Run) -> None:
    """A rehearsal's figures mean nothing."""
    model = full_size(run)
    bandwidth = timing.bandwidth(device_of(run))
    context = model.sizes.long_prompt // 64
    batch_sizes = (1,) if run.rehearsal else (1, 8, 32, 128)
    common = f"{PLAIN} --load-format dummy --context-length {context + _OUTPUT_TOKENS} --cuda-graph-bs 1 8 32 128"
    common += f" --max-total-tokens {max(batch_sizes) * (context + 2 * _OUTPUT_TOKENS)}"
    for setting in ("--quantization unquant", *_SETTINGS):
        config = engines.serve_config(run, model.target, f"{common} {setting}")
        loaded = engines.load(run, config)
        weight_bytes = loaded.sizes.weight_bytes
        with engines.start(run, config, loaded) as engine:
            for size in batch_sizes:
                sampling = Sampling(_OUTPUT_TOKENS)
                requests = [random_request(model.config.vocab_size, context, seed, sampling) for seed in range(size)]
                with timing.decoding(engine, requests) as batch:
                    seconds = batch.step_seconds(3 if run.rehearsal else 40)
                run.figure(f"{setting}, batch {size}", 1e3 * seconds, "ms a step")
                if size == 1:
                    share = weight_bytes / seconds / bandwidth
                    run.figure(f"{setting}, batch 1, the weights' share of bandwidth", 100 * share, "%")
        run.expect(seconds > 0, f"{setting} was timed; it has no target")
        del loaded, engine, batch  # so that the next has their memory
