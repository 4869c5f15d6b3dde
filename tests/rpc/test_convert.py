import dataclasses
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from pdspec.core import messages, worker
from pdspec.rpc import convert, worker_pb2

ROOT = Path(__file__).parents[2]
COMMANDS, EVENTS = typing.get_args(messages.Command), typing.get_args(messages.Event)


def example(kind):
    if dataclasses.is_dataclass(kind):
        return kind(*map(example, typing.get_type_hints(kind).values()))
    if typing.get_origin(kind) is tuple:
        return (example(typing.get_args(kind)[0]),) * 2
    return {int: 7, float: 0.5, str: "é", bytes: b"\0", bool: True}[kind]


@pytest.mark.parametrize("kind", [*COMMANDS, *EVENTS, worker.WorkerInfo, worker.TextAssets, worker.WorkerStats])
def test_each_record_mirrors_its_message(kind):
    record = example(kind)
    assert convert.from_message(kind, convert.to_message(record)) == record
    assert set(getattr(worker_pb2, kind.__name__).DESCRIPTOR.fields_by_name) == set(kind.__slots__)


@pytest.mark.parametrize(("batches", "kinds"), [(convert.commands, COMMANDS), (convert.events, EVENTS)])
def test_batches_keep_kind_and_order(batches, kinds):
    records = list(map(example, kinds))
    assert batches.unpack(batches.pack(records)) == records


def test_the_stubs_are_current(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, "proto/pdspec/rpc/worker.proto"],
        cwd=ROOT,
        check=True,
    )
    stubs = list(tmp_path.rglob("worker_pb2*"))
    assert len(stubs) == 3
    for stub in stubs:
        assert stub.read_text() == (ROOT / stub.relative_to(tmp_path)).read_text(), "run `make proto`"
