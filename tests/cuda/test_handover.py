"""Pages cross between the device memory of two processes, and decode takes the steps of a colocated worker."""

import dataclasses
import importlib.util
import multiprocessing

import pytest

from pdspec.core import messages as m
from pdspec.core.config import TransferConfig
from tests.cuda import prefill_process
from tests.support.offline import await_event, longest_step, make_requests, small_config, steps_of


@pytest.mark.parametrize(("transport", "package"), [("nixl", "nixl_cu13"), ("zmq", "zmq")], ids=["nixl", "zmq"])
def test_a_handover_between_two_processes_over(device, models, transport, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"this host cannot use {transport}: {package} is not installed")
    gpu = device.type == "cuda"
    config = small_config(models, "EAGLE3", graph_sizes=(1, 2) * gpu, overlap=True)
    config = dataclasses.replace(config, transfer=TransferConfig(transport))
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    prefill = dataclasses.replace(config, role="prefill")
    process = context.Process(target=prefill_process.serve, args=[device, prefill, theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        requests = make_requests(4, seed=11)
        expected = steps_of(prefill_process.start_on(device, config), requests)
        decode, source = prefill_process.start_on(device, dataclasses.replace(config, role="decode")), pipe.recv()
        for id, request, steps in zip("abcd", requests, expected, strict=True):
            decode.submit(m.Reserve(id, request))
            await_event(decode, m.Reserved)
            pipe.send(m.Prefill(id, request))
            first, leased = pipe.recv(), pipe.recv()
            decode.submit(m.Pull(id, m.Handoff(source, 0, leased.pages, first.tokens[0])))
            await_event(decode, m.Pulled)
            pipe.send(m.EndLease(id))
            events = [first]
            decode.on_events = events.extend
            decode.submit(m.Confirm(id, pipe.recv().intact))
            while not events[-1].finished:
                decode.turn()
            assert [event.tokens for event in events] == steps
        assert longest_step(expected) > 2
        assert decode.stats.handoff_bytes > 0 and decode.stats.handoff_failures == 0
        decode.close()
    finally:
        process.kill()
        process.join()
