"""Tensor parallelism: NCCL's collectives inside graphs, or gloo's in a rehearsal."""

import torch

from checks import engines
from checks.acceptance import expect_acceptance
from checks.engines import eagle3
from checks.judge import Judge
from checks.model import made_up
from checks.responses import generate, uneven_requests
from checks.run import Run, Skip


def check(run: Run) -> None:
    if not run.rehearsal and torch.cuda.device_count() < 2:
        raise Skip("NCCL needs two GPUs, and one is visible")
    model = made_up(run)
    greedy = uneven_requests(model, 12, seed=0, logprobs=5)
    options = uneven_requests(model, 4, seed=1, temperature=0.6, top_p=0.9, frequency_penalty=0.5)
    config = engines.small_config(run, model, f"{eagle3(model.head)} --tp-size 2")
    with engines.start(run, config) as engine:
        responses = generate(engine, [*greedy, *options])
        responses += generate(engine, uneven_requests(model, 1, seed=2))
    Judge(run, model).check("two ranks", responses)
    expect_acceptance(run, "two ranks", responses)
