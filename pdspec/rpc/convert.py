"""Converts between core's records and the messages of the same names, field by field."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import Message

from pdspec.core.messages import Command, Event, Tokens
from pdspec.rpc import worker_pb2

Record = TypeVar("Record")
_Converter = Callable[[Any], Any]


class _Field(NamedTuple):
    """A converter is None for a plain value, which spares a call."""

    name: str
    read: _Converter | None
    write: _Converter | None


def to_message(record: Any) -> Any:
    message_class = getattr(worker_pb2, type(record).__name__)
    return message_class(**_as_fields(record))


def from_message(kind: type[Record], message: Message) -> Record:
    values = []
    for name, read, _ in _fields(typing.cast(Any, kind)):
        value = getattr(message, name)
        values.append(read(value) if read else value)
    return kind(*values)


def _as_fields(record: Any) -> dict[str, Any]:
    values = {}
    for name, _, write in _fields(typing.cast(Any, type(record))):
        value = getattr(record, name)
        values[name] = write(value) if write else value
    return values


@functools.cache
def _fields(kind: Any) -> list[_Field]:
    hints = typing.get_type_hints(kind)
    sent = [field for field in dataclasses.fields(kind) if field.metadata.get("sent", True)]  # any others come last
    return [_Field(field.name, *_converters(hints[field.name])) for field in sent]


def _converters(hint: Any) -> tuple[_Converter | None, _Converter | None]:
    """How to read and how to write a value of this type."""
    if dataclasses.is_dataclass(hint):
        return functools.partial(from_message, typing.cast(type[Any], hint)), _as_fields
    if typing.get_origin(hint) is not tuple:
        return None, None
    read_item, write_item = _converters(typing.get_args(hint)[0])
    if not (read_item and write_item):
        return _read_plain_items, None

    def read_items(items: Any) -> tuple[Any, ...]:
        return tuple(map(read_item, items)) if items else ()

    def write_items(items: tuple[Any, ...]) -> list[Any]:
        return list(map(write_item, items))

    return read_items, write_items


def _read_plain_items(items: Any) -> tuple[Any, ...]:
    return tuple(items[:])  # a slice is read in one call, where iterating makes one for each item


class _Batches(typing.Generic[Record]):
    """A list of records as a message whose `items` each hold one of several kinds."""

    def __init__(self, batch: Any, item: Any, union: Any) -> None:
        records = {kind.__name__: kind for kind in typing.get_args(union)}
        self._batch = batch
        self._kinds = {field.name: records[field.message_type.name] for field in item.DESCRIPTOR.fields}
        self._names = {kind: name for name, kind in self._kinds.items()}

    def pack(self, records: Iterable[Record]) -> Any:
        items = [{self._names[type(record)]: _as_fields(record)} for record in records]
        return self._batch(items=items)

    def unpack(self, batch: Any) -> list[Record]:
        records = []
        for item in batch.items:
            name = item.WhichOneof("kind")
            records.append(from_message(self._kinds[name], getattr(item, name)))
        return records


class _Events(_Batches[Event]):
    """Nearly every event is a Tokens without logprobs, one for each request in each step.

    A worker packs them while its engine waits for the GIL, so they are written field by field, with no reflection.
    """

    def pack(self, records: Iterable[Event]) -> Any:
        batch = self._batch()
        add = batch.items.add
        for event in records:
            if type(event) is not Tokens or event.token_logprobs or event.echoed:
                add(**{self._names[type(event)]: _as_fields(event)})
                continue
            message = add().tokens
            message.id = event.id
            message.tokens.extend(event.tokens)
            # Testing a field costs less than setting it to its default.
            if event.num_draft_tokens:
                message.num_draft_tokens = event.num_draft_tokens
            if event.cached_tokens:
                message.cached_tokens = event.cached_tokens
            if event.finished:
                message.finished = True
            if event.queued_seconds:
                message.queued_seconds = event.queued_seconds
        return batch


commands = _Batches[Command](worker_pb2.Commands, worker_pb2.Command, Command)
events = _Events(worker_pb2.Events, worker_pb2.Event, Event)
