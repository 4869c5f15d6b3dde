"""Pages cross between the device memory of two processes, and decode takes the steps of a colocated worker."""

import dataclasses
import functools
import importlib.util

import pytest

from checks.kv_transfer import generate_split, prefill_process
from pdspec.core.config import TransferConfig
from tests.cuda.prefill_process import start_on
from tests.support.offline import longest_step, make_requests, small_config, steps_of


@pytest.mark.parametrize(("transport", "package"), [("nixl", "nixl_cu13"), ("zmq", "zmq")], ids=["nixl", "zmq"])
def test_a_kv_transfer_between_two_processes_over(device, models, transport, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"this host cannot use {transport}: {package} is not installed")
    graph_sizes = (1, 2) if device.type == "cuda" else ()
    config = small_config(models, "EAGLE3", graph_sizes=graph_sizes, overlap=True)
    config = dataclasses.replace(config, transfer=TransferConfig(transport))
    requests = make_requests(4, seed=11)
    start_prefill = functools.partial(start_on, device, dataclasses.replace(config, role="prefill"))

    with (
        prefill_process(start_prefill) as prefill,
        start_on(device, config) as colocated,
        start_on(device, dataclasses.replace(config, role="decode")) as decode,
    ):
        expected = steps_of(colocated, requests)
        responses = generate_split(prefill, decode, requests)
        stats = decode.stats

    assert [response.steps for response in responses] == expected
    assert longest_step(expected) > 2
    assert stats.handoff_bytes > 0
    assert stats.handoff_failures == 0
