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
    # This prompt's pages move in several runs, while its later chunks are computed.
    longest = model.sizes.long_prompt // 4
    flags = f"{eagle3(model.head)} --disaggregation-transfer-backend {transport}"
    flags += f" --context-length {longest + 256}"
    prefill_gpu = 1 if torch.cuda.device_count() > 1 else 0
    prefill_flags = f"{flags} --base-gpu-id {prefill_gpu}"
    prefill_config = _never_lapsing(engines.small_config(run, model, prefill_flags, PREFILL))
    decode_config = engines.small_config(run, model, flags, DECODE)
    for name, value in ucx_settings(decode_config.transfer, not run.rehearsal).items():
        os.environ.setdefault(name, value)

    vocab_size = model.config.vocab_size
    sampling = Sampling(model.sizes.output, logprobs=5)
    requests = [
        *uneven_requests(model, 32, seed=0, logprobs=5),
        *uneven_requests(model, 8, seed=1, temperature=0.6),
        *(random_request(vocab_size, length, length, sampling) for length in (1, 31, 32, 33, longest)),
    ]
    with (
        prefill_process(functools.partial(engines.start, run, prefill_config)) as prefill,
        engines.start(run, decode_config) as decode,
    ):
        responses = generate_split(prefill, decode, requests)
        stats = decode.stats

    # When a KV transfer fails, decode computes the prompt itself, and the response is still right.
    moved = stats.handoff_bytes
    failures = stats.handoff_failures
    claim = f"{moved / 1e6:.1f} MB moved, and {failures} KV transfers failed"
    run.expect(moved > 0 and failures == 0, claim)
    run.figure(f"reads over {transport}", moved / max(stats.handoff_seconds, 1e-9) / 1e9, "GB/s")
    Judge(run, model).check("split", responses)
    expect_acceptance(run, "split", responses)
    expect_first_drafts(run, "split", responses)


def _never_lapsing(config: EngineConfig) -> EngineConfig:
    """Nothing renews the leases here."""
    transfer = dataclasses.replace(config.transfer, lease_seconds=3600.0)
    return dataclasses.replace(config, transfer=transfer)
