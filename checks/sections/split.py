"""Prefill and decode in two processes, on two GPUs where there are two."""

import dataclasses
import functools
import os

import torch

from checks import engines
from checks.acceptance import expect_acceptance, expect_first_drafts
from checks.engines import eagle3
from checks.host import require
from checks.judge import Judge
from checks.kv_transfer import generate_split, prefill_process
from checks.model import made_up
from checks.responses import random_request, uneven_requests
from checks.run import Run
from pdspec.core.config import EngineConfig
from pdspec.core.request import Sampling
from pdspec.core.worker import DECODE, PREFILL
from pdspec.transfer.select import ucx_settings


def check_zmq(run: Run) -> None:
    require("zmq")
    _check(run, "zmq")


def check_nixl(run: Run) -> None:
    require("nixl_cu13")
    _check(run, "nixl")


def _check(run: Run, transport: str) -> None:
    model = made_up(run)
    longest = model.sizes.long_prompt // 4  # its pages move in several runs, while its later chunks are computed
    flags = f"{eagle3(model.head)} --disaggregation-transfer-backend {transport} --context-length {longest + 256}"
    prefill_gpu = int(torch.cuda.device_count() > 1)
    prefill_config = _never_lapsing(engines.small_config(run, model, f"{flags} --base-gpu-id {prefill_gpu}", PREFILL))
    decode_config = engines.small_config(run, model, flags, DECODE)
    for name, value in ucx_settings(decode_config.transfer, not run.rehearsal).items():
        os.environ.setdefault(name, value)

    vocab_size = model.config.vocab_size
    sampling = Sampling(model.sizes.answer, logprobs=5)
    requests = [
        *uneven_requests(model, 32, seed=0, logprobs=5),
        *uneven_requests(model, 8, seed=1, temperature=0.6),
        *(random_request(vocab_size, length, length, sampling) for length in (1, 31, 32, 33, longest)),
    ]
    with (
        prefill_process(functools.partial(engines.start, run, prefill_config)) as prefill,
        engines.start(run, decode_config) as decode,
    ):
        answers = generate_split(prefill, decode, requests)
        stats = decode.stats

    # Decode computes a prompt itself when its hand-over fails, and the answer is then right all the same.
    moved = stats.handoff_bytes > 0 and stats.handoff_failures == 0
    run.expect(moved, f"{stats.handoff_bytes / 1e6:.1f} MB moved, and {stats.handoff_failures} hand-overs failed")
    run.figure(f"reads over {transport}", stats.handoff_bytes / max(stats.handoff_seconds, 1e-9) / 1e9, "GB/s")
    Judge(run, model).check("split", answers)
    expect_acceptance(run, "split", answers)
    expect_first_drafts(run, "split", answers)


def _never_lapsing(config: EngineConfig) -> EngineConfig:
    """Nothing renews the leases here."""
    return dataclasses.replace(config, transfer=dataclasses.replace(config.transfer, lease_seconds=3600.0))
