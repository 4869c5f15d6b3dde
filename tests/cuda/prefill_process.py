"""A prefill engine in a process of its own, driven through a pipe."""

import os
import threading

from pdspec.kernels.reference import ReferenceKernels
from pdspec.transfer.select import ucx_settings
from tests.support.offline import start


def start_on(device, config):
    os.environ |= ucx_settings(config.transfer, device.type == "cuda")
    if device.type == "cpu":
        return start(config, ReferenceKernels())[0]
    from pdspec.kernels.triton import TritonKernels

    return start(config, TritonKernels(device))[0]


def serve(device, config, pipe):
    engine = start_on(device, config)
    engine.on_events = lambda events: [pipe.send(event) for event in events]
    pipe.send(engine.info.endpoint)
    threading.Thread(target=engine.run, daemon=True).start()
    while command := pipe.recv():
        engine.submit(command)
    os._exit(0)
