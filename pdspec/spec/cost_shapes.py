"""The batches on which step costs are measured. The scheduler can produce each one of them."""

from collections.abc import Iterable
from typing import NamedTuple

_FINE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)  # without graphs; a CPU's cost turns upwards in this range


class Limits(NamedTuple):
    seats: int
    width: int  # the rows of a decoding request with all its guesses
    prompt_rows: int  # in one step; 0 for a worker that only decodes
    longest_chunk: int


class BatchShape(NamedTuple):
    decodes: list[int]  # each request's rows
    chunks: list[int]


def rows_to_measure(limits: Limits, captured: Iterable[int]) -> list[int]:
    """Every captured size, then a doubling tail, up to the most that a step can hold."""
    sizes = sorted(set(captured)) or list(_FINE_ROWS)
    while sizes[-1] < limits.seats * limits.width + limits.prompt_rows:
        sizes.append(2 ** sizes[-1].bit_length())
    return [rows for rows in sorted({*sizes, limits.seats * limits.width}) if shape_of(rows, limits)]


def shape_of(rows: int, limits: Limits) -> BatchShape | None:
    """Rows beyond a full decode step can only be prompt chunks, beside decoding requests of full width.

    Splitting them evenly over the requests instead would time a step that never happens, with the wrong attention.
    """
    if rows <= limits.seats * limits.width:
        return BatchShape(_split(rows, -(-rows // limits.width)), [])
    for chunks in range(1, limits.seats + 1):
        decodes = limits.seats - chunks
        rest = rows - decodes * limits.width
        if rest <= min(limits.prompt_rows, chunks * limits.longest_chunk):
            return BatchShape([limits.width] * decodes, _split(rest, chunks))
    return None


def _split(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
