"""Starts an engine for test_kv_transfer.py. It has a module of its own so that the prefill process can import it."""

import contextlib
import os

from pdspec.kernels.reference import ReferenceKernels
from pdspec.transfer.select import ucx_settings
from tests.support.offline import start


def start_on(device, config):
    os.environ |= ucx_settings(config.transfer, device.type == "cuda")
    if device.type == "cuda":
        from pdspec.kernels.triton import TritonKernels

        kernels = TritonKernels(device)
    else:
        kernels = ReferenceKernels()
    engine, _ = start(config, kernels)
    return contextlib.closing(engine)
