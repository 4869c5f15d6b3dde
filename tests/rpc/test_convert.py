import asyncio
import dataclasses
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from pdspec.core import messages, worker
from pdspec.core.request import Logprob, Request, Sampling
from pdspec.rpc import convert, streams, worker_pb2
from pdspec.worker.outbox import Outbox

ROOT = Path(__file__).parents[2]
COMMANDS = typing.get_args(messages.Command)
EVENTS = typing.get_args(messages.Event)


def example(kind):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        sent = [field for field in dataclasses.fields(kind) if field.metadata.get("sent", True)]
        return kind(*(example(hints[field.name]) for field in sent))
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


def test_plain_steps_are_packed_as_the_same_bytes_as_by_reflection():
    steps = [
        messages.Tokens("a", tokens, num_draft_tokens, cached, finished, seconds)
        for tokens in ((), (0,), (5, 2**31))
        for num_draft_tokens in (0, 3)
        for cached in (0, 16)
        for finished in (False, True)
        for seconds in (0.0, 0.5)
    ]
    expected = worker_pb2.Events(items=[{"tokens": convert.to_message(step)} for step in steps])
    assert convert.events.pack(steps).SerializeToString() == expected.SerializeToString()
    assert convert.events.unpack(expected) == steps


async def gather(batches):
    return [batch async for batch in batches]


def test_a_step_is_one_message_unless_it_is_heavy_with_logprobs():
    plain = [messages.Tokens(str(id), (1,), 0, 0, False) for id in range(256)]
    heavy = [messages.Tokens(str(id), (1,), 0, 0, False, echoed=(Logprob(0, (), ()),) * 600) for id in range(3)]
    for events, expected in ((plain, [plain]), (heavy, [heavy[:2], heavy[2:]])):
        outbox = Outbox()
        for event in events:
            outbox.put(event)
        outbox.close()
        assert asyncio.run(gather(outbox.batches())) == expected


def test_long_prompts_are_spread_over_messages():
    commands = [messages.Generate(str(id), Request((1,) * 8192, 8192, Sampling(1))) for id in range(10)]
    queue = asyncio.Queue()
    for command in (*commands, None):
        queue.put_nowait(command)
    assert asyncio.run(gather(streams.batches(queue))) == [commands[:4], commands[4:8], commands[8:]]
