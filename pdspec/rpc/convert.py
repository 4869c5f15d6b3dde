"""Converts between core's records and the messages of the same names, field by field."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message

from pdspec.core.messages import Command, Event, Tokens
from pdspec.rpc import worker_pb2

Record = TypeVar("Record")
_Converter = Callable[[Any], Any] | None


def to_message(record: Any) -> Any:
    return getattr(worker_pb2, type(record).__name__)(**_as_fields(record))


def from_message(kind: type[Record], message: Message) -> Record:
    fields = _fields(typing.cast(Any, kind))
    return kind(*[read(getattr(message, name)) if read else getattr(message, name) for name, read, _ in fields])


def _as_fields(record: Any) -> dict[str, Any]:
    fields = _fields(typing.cast(Any, type(record)))
    return {name: write(getattr(record, name)) if write else getattr(record, name) for name, _, write in fields}


@functools.cache
def _fields(kind: Any) -> list[tuple[str, _Converter, _Converter]]:
    """Each field's name, and how to read and write it where it is not a plain value."""

    def converters(hint: Any) -> tuple[_Converter, _Converter]:
        if dataclasses.is_dataclass(hint):
            return functools.partial(from_message, typing.cast(type[Any], hint)), _as_fields
        if typing.get_origin(hint) is not tuple:
            return None, None
        read, write = converters(typing.get_args(hint)[0])
        if read and write:
            return lambda items: tuple(map(read, items)) if items else (), lambda items: list(map(write, items))
        return lambda items: tuple(items[:]), None

    return [(name, *converters(hint)) for name, hint in typing.get_type_hints(kind).items()]


class _Batches(typing.Generic[Record]):
    """A list of records as a message whose `items` each hold one of several kinds."""

    def __init__(self, batch: Any, item: Any, union: Any) -> None:
        records = {kind.__name__: kind for kind in typing.get_args(union)}
        self._batch = batch
        self._kinds = {field.name: records[field.message_type.name] for field in item.DESCRIPTOR.fields}
        self._names = {kind: name for name, kind in self._kinds.items()}

    def pack(self, records: Iterable[Record]) -> Any:
        return self._batch(items=[{self._names[type(record)]: _as_fields(record)} for record in records])

    def unpack(self, batch: Any) -> list[Record]:
        named = ((item.WhichOneof("kind"), item) for item in batch.items)
        return [from_message(self._kinds[name], getattr(item, name)) for name, item in named]


class _Events(_Batches[Event]):
    """Nearly every event is a Tokens without logprobs, one for each request in each step.

    A worker packs them while its engine waits for the GIL, so they are written field by field, with no reflection.
    """

    def pack(self, records: Iterable[Event]) -> Any:
        batch = self._batch()
        add = batch.items.add
        for event in records:
            if type(event) is not Tokens or event.scores or event.echoed:
                add(**{self._names[type(event)]: _as_fields(event)})
                continue
            message = add().tokens
            message.id = event.id
            message.tokens.extend(event.tokens)
            # Testing a field costs less than setting it to its default.
            if event.guesses:
                message.guesses = event.guesses
            if event.cached_tokens:
                message.cached_tokens = event.cached_tokens
            if event.finished:
                message.finished = True
            if event.queued_seconds:
                message.queued_seconds = event.queued_seconds
        return batch


commands = _Batches[Command](worker_pb2.Commands, worker_pb2.Command, Command)
events = _Events(worker_pb2.Events, worker_pb2.Event, Event)
