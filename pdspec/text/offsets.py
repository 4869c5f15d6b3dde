"""Where in a text each of its tokens begins, in characters."""

import codecs
from collections.abc import Iterable, Iterator


class Offsets:
    """Follows a text that is made from tokens' bytes. The parts of one character all have its offset."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, piece: bytes) -> int:
        """The offset of the token that adds these bytes."""
        # Unless the first byte goes on with a character, it ends one that was left unfinished.
        first = self._utf8.decode(piece[:1])
        is_pending = bool(self._utf8.getstate()[0])
        offset = self._length + max(len(first) - (0 if is_pending else 1), 0)
        self._length += len(first) + len(self._utf8.decode(piece[1:]))
        return offset


def from_spans(spans: Iterable[tuple[int, int]]) -> Iterator[int]:
    """A tokenizer's spans may leave out a token's leading space, and are (0, 0) for a token that it adds."""
    covered = 0
    for start, end in spans:
        yield min(start, covered) if end else covered
        covered = max(covered, end)
