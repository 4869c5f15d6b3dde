"""Decodes a large JSON body in short steps, and builds no more of it than a request can use.

The C scanner keeps the GIL until it has read all that it is given, and makes 400 MB of 16 MiB of `[],`.
"""

import json
import json.scanner
import re
import time
from typing import Any

from pdspec.core.errors import RequestError

# Token ids are not counted. No body of 256 KiB has more.
MAX_VALUES = 1 << 17

_ID_FIELDS = ("prompt", "input_ids", "tokens")
# Each of these takes under a millisecond.
_SLICE_CHARACTERS = 16 << 10
_VALUES_AT_ONCE = 512
_OPENS_NUMBERS = re.compile(r"\[\s*[-0-9]")
_FIELD_NAME = re.compile(r'"(\w+)"\s*:\s*$', re.ASCII)
_FIELD_NAME_CHARACTERS = 80

_scan_in_c = json.scanner.make_scanner(json.JSONDecoder())  # type: ignore[arg-type]


class LargeDecoder(json.JSONDecoder):
    """Of a list of over `max_ids` token ids it keeps only the start, and says so in `too_long`."""

    def __init__(self, max_ids: int) -> None:
        super().__init__()
        self.too_long: tuple[str, int] | None = None  # the field, and how many ids its list had
        self._max_ids = max_ids
        self._num_values = 0
        self._field = "body"  # the one being read

    def load(self, raw: bytearray) -> Any:
        self.scan_once = self._scan_body
        try:
            return self.decode(raw.decode(json.detect_encoding(raw), "surrogatepass"))
        finally:
            del self.scan_once  # a cycle

    def _scan_body(self, text: str, start: int) -> tuple[Any, int]:
        if text.startswith("{", start):
            return _scan_object(text, start, self._scan_field)
        return self._scan(text, start)

    def _scan_field(self, text: str, start: int) -> tuple[Any, int]:
        name = _FIELD_NAME.search(text, max(start - _FIELD_NAME_CHARACTERS, 0), start)
        self._field = name[1] if name else "body"
        return self._scan(text, start)

    def _scan(self, text: str, start: int) -> tuple[Any, int]:
        """The value at `start`, and where it ends."""
        self._count(1)
        if self._num_values % _VALUES_AT_ONCE == 0:
            _let_others_run()
        opening = text[start : start + 1]
        if opening == "{":
            return _scan_object(text, start, self._scan)
        if opening != "[":
            return _scan_in_c(text, start)
        if end := _end_of_numbers(text, start):
            return self._numbers(text, start + 1, end), end + 1
        return json.decoder.JSONArray((text, start + 1), self._scan)  # type: ignore[attr-defined, no-any-return]

    def _numbers(self, text: str, start: int, end: int) -> list[Any]:
        count = text.count(",", start, end) + 1
        if self._field not in _ID_FIELDS:
            self._count(count)
        elif count > self._max_ids:
            self.too_long = (self._field, count)
            end = _end_of_slice(text, start, end)
        numbers = []
        while start <= end:
            stop = _end_of_slice(text, start, end)
            numbers += _parse_slice(text, start, stop)
            start = stop + 1
            if start <= end:
                _let_others_run()
        return numbers

    def _count(self, values: int) -> None:
        self._num_values += values
        if self._num_values > MAX_VALUES:
            raise RequestError(self._field, f"takes the body over the limit of {MAX_VALUES} JSON values")


def _let_others_run() -> None:
    """Otherwise the event loop waits 5 ms for the GIL after each of its system calls."""
    time.sleep(0)


def _scan_object(text: str, start: int, scan: Any) -> tuple[Any, int]:
    return json.decoder.JSONObject((text, start + 1), True, scan, None, None)  # type: ignore[attr-defined, no-any-return]


def _end_of_numbers(text: str, start: int) -> int | None:
    """Where the list at `start` closes, if it opens with a number and every comma in it is its own."""
    if not _OPENS_NUMBERS.match(text, start):
        return None
    end = text.find("]", start)
    if end < 0 or any(text.find(opening, start + 1, end) >= 0 for opening in '[{"'):
        return None
    return end


def _end_of_slice(text: str, start: int, end: int) -> int:
    comma = text.find(",", start + _SLICE_CHARACTERS, end)
    return end if comma < 0 else comma


def _parse_slice(text: str, start: int, stop: int) -> list[Any]:
    try:
        numbers: list[Any] = json.loads(f"[{text[start:stop]}]")
    except json.JSONDecodeError as error:
        raise json.JSONDecodeError(error.msg, text, start + error.pos - 1) from None
    if not numbers:  # after a trailing comma
        raise json.JSONDecodeError("Expecting value", text, stop)
    return numbers
