"""What a worker does before it is ready, at all of Llama-3.1-8B's layers."""

import time

import torch

from checks import engines
from checks.model import Model, full_size
from checks.responses import generate, random_request, uneven_requests
from checks.run import Run
from pdspec.core.request import Sampling
from pdspec.engine.device import open_kernels
from pdspec.runner.check import Sizes, check_kernels


def compare_kernels(run: Run) -> None:
    model = full_size(run)
    flags = f"{engines.eagle3(model.head, 'EAGLE3,NGRAM')} --load-format dummy"
    config = engines.serve_config(run, model.target, flags)
    kernels = open_kernels(config)
    for result in check_kernels(Sizes.read(config, kernels), kernels):
        claim = f"{result}, the worst of {result.cases} cases in {result.seconds:.1f} s"
        run.expect(result.passed, claim)


def check_defaults(run: Run) -> None:
    _serve_burst(run, full_size(run), "")


def check_eagle3_defaults(run: Run) -> None:
    model = full_size(run)
    _serve_burst(run, model, engines.draft_flags(model.head))


def _serve_burst(run: Run, model: Model, drafter: str) -> None:
    """Covers every graph, the launch check, pool sizing and the budget's measurements."""
    flags = f"{drafter} --load-format dummy"
    if run.rehearsal:
        flags += " --max-total-tokens 16384 --context-length 4096"
    config = engines.serve_config(run, model.target, flags)
    count = config.scheduler.max_running + 32
    requests = uneven_requests(model, count, seed=0, temperature=0.6, top_p=0.9)
    vocab_size = model.config.vocab_size
    requests.append(random_request(vocab_size, model.sizes.long_prompt, 0, Sampling(8)))

    began = time.monotonic()
    with engines.start(run, config, engines.load(run, config, check=True)) as engine:
        run.figure("start-up", time.monotonic() - began, "s")
        run.figure("KV pool", engine.info.pool_tokens, "tokens")
        responses = generate(engine, requests, at_once=len(requests))
    full = sum(len(each.tokens) == each.request.sampling.max_new_tokens for each in responses)
    claim = f"{full} of {len(requests)} requests that came at once ran to their full length"
    run.expect(full == len(requests), claim)
    if not run.rehearsal:
        run.figure("peak memory", torch.cuda.max_memory_reserved() / 1e9, "GB")
