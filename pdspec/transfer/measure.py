"""Measures a read between two processes, since within one UCX never uses CUDA IPC.

The caller serves a pool. A child runs this module to read it, so a crash or a hang can be reported.
"""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import TransferConfig
from pdspec.core.errors import PdspecError, TransferError
from pdspec.core.messages import Endpoint
from pdspec.transfer.select import UCX_SHOW_READS, open_transport, transport_settings

_PAGES = 128
_PAGE_BYTES = 1 << 20
_ROUNDS = 3
_CHILD_SECONDS = 120
_RESULT = "result: "  # marks the child's own line among UCX's
# The last row of UCX's table for the other process, as in `| 8227..inf | zero-copy | cuda_ipc/cuda |`.
_LARGE_READS = re.compile(r"intra-node[\s\S]*?\|\s*\d+\w?\.\.inf\s*\|\s*(.+?)\s*\|\s*(.+?)\s*\|")


class Measurement(NamedTuple):
    bytes_per_second: float
    link: str  # for UCX, its own account of what it chose
    fix: str  # empty for a sound link


def measure_link(
    backend: str,
    device: torch.device,
    settings: Mapping[str, str] | None = None,
    source_device: torch.device | None = None,
) -> Measurement:
    """Reads into `device`, as two workers on loopback would. `settings` override both sides' environment."""
    config = TransferConfig(backend)
    defaults = transport_settings(config, device.type == "cuda")
    environment = {**defaults, **os.environ, **(settings or {})}
    pool = _numbered_pages(source_device or device)
    with _environment(environment):
        source = open_transport(config, pool, secrets.token_hex(8))
    with contextlib.closing(source):
        job = {"backend": backend, "device": str(device), "metadata": source.metadata.hex()}
        output = _run_reader(job, environment | UCX_SHOW_READS)
    ucx_output, _, line = output.partition(_RESULT)
    result = json.loads(line.splitlines()[0])
    if "error" in result:
        raise TransferError(result["error"])
    measurement = Measurement(**result)
    if match := _LARGE_READS.search(ucx_output):
        protocol, transport = match.groups()
        return measurement._replace(link=f"{protocol} over {transport}")
    return measurement


def _numbered_pages(device: torch.device) -> Tensor:
    """uint8 [pages, page_bytes], written by the time this returns."""
    numbers = torch.arange(1, _PAGES + 1, dtype=torch.uint8)
    return numbers[:, None].repeat(1, _PAGE_BYTES).to(device)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _run_reader(job: dict[str, str], environment: Mapping[str, str]) -> str:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "pdspec.transfer.measure"],
            input=json.dumps(job),  # not on the command line, as it holds the pool's secret
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TransferError(f"the read had not ended after {_CHILD_SECONDS} s") from None
    if _RESULT not in child.stdout:
        last_lines = " ".join((child.stdout + child.stderr).splitlines()[-3:])
        raise TransferError(f"the reading process exited with status {child.returncode}: {last_lines}")
    return child.stdout


def _read(backend: str, device: torch.device, metadata: bytes) -> Measurement:
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    pool = torch.zeros(_PAGES, _PAGE_BYTES, dtype=torch.uint8).to(device)
    config = TransferConfig(backend)
    source = Endpoint(backend, config.host, "", metadata)
    times = []
    with (
        contextlib.closing(open_transport(config, pool, secrets.token_hex(8))) as transport,
        contextlib.closing(transport.connect(source)) as connection,
    ):
        for _ in range(_ROUNDS):
            began = time.perf_counter()
            connection.read(range(_PAGES), range(_PAGES))
            times.append(time.perf_counter() - began)
    if not torch.equal(pool, _numbered_pages(device)):
        raise TransferError("the pages did not arrive intact")
    speed = pool.numel() / min(times)
    return Measurement(speed, connection.link.description, connection.link.problem(speed))


def _main() -> None:
    job = json.load(sys.stdin)
    result: dict[str, Any]
    try:
        measurement = _read(job["backend"], torch.device(job["device"]), bytes.fromhex(job["metadata"]))
        result = measurement._asdict()
    except PdspecError as error:
        result = {"error": str(error)}
    print(f"\n{_RESULT}{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    _main()
