"""How heads are dealt to tensor-parallel ranks, and so where each head's KV lies in a rank's page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_ALIGNMENT = 64
_ITEM_BYTES = {"float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4}


class Rank(NamedTuple):
    number: int = 0
    size: int = 1

    def share(self, total: int) -> range:
        """This rank's run of `total` things. Runs differ in length by at most one."""
        return range(total * self.number // self.size, total * (self.number + 1) // self.size)

    def share_blocks(self, total: int, block: int) -> range:
        """This rank's run, cut only at multiples of `block`. The last block may be short."""
        blocks = self.share(-(-total // block))
        return range(blocks.start * block, min(blocks.stop * block, total))

    def padded_share(self, total: int) -> range:
        """This rank's run where all are padded to one length. The last may be short, or empty."""
        each = -(-total // self.size)
        return range(min(each * self.number, total), min(each * (self.number + 1), total))

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, neighbouring ranks each keep a copy of one."""
        share = self.share(total)
        return range(share.start, max(share.stop, share.start + 1))

    def query_heads(self, total: int, kv_total: int) -> range:
        """Those that read this rank's KV heads. Empty with too many ranks.

        The copies of a KV head divide its queries among them.
        """
        group = total // kv_total
        own = self.kv_heads(kv_total)
        holders = [number for number in range(self.size) if Rank(number, self.size).kv_heads(kv_total) == own]
        share = Rank(holders.index(self.number), len(holders)).share(group * len(own))
        return range(group * own.start + share.start, group * own.start + share.stop)


class Span(NamedTuple):
    """Bytes that move from a peer's page to one's own."""

    remote: int
    local: int
    size: int


class Pieces(NamedTuple):
    """The same spans of each of some pages."""

    remote: Sequence[int]
    local: Sequence[int]
    spans: Sequence[Span]


@dataclass(frozen=True, slots=True)
class Part:
    """[heads, *shape]. Heads are outermost, so that some heads of a page are one piece too."""

    name: str
    dtype: str
    heads: int  # over all ranks; a part with one head is on every rank
    shape: tuple[int, ...]

    @property
    def head_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class PageLayout:
    """A page is one run of bytes, holding each part in turn, and so moves as one large piece."""

    parts: tuple[Part, ...]

    def __str__(self) -> str:
        return "; ".join(f"{part.name} {part.dtype}{[part.heads, *part.shape]}" for part in self.parts)

    def offsets(self, rank: Rank) -> list[int]:
        """Where each part starts, and where the page ends."""
        sizes = (len(rank.kv_heads(part.heads)) * part.head_bytes for part in self.parts)
        aligned = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
        return list(accumulate(aligned, initial=0))

    def page_bytes(self, rank: Rank) -> int:
        return self.offsets(rank)[-1]

    def spans(self, reader: Rank, sources: int) -> dict[int, list[Span]]:
        """What `reader` takes from each rank of a worker that has `sources` of them, to fill its own page.

        Where several ranks have a copy of a head, as all have of latent vectors, the readers spread over them.
        """
        if sources == reader.size:
            return {reader.number: [Span(0, 0, self.page_bytes(reader))]}
        ranks = [Rank(number, sources) for number in range(sources)]
        spans: dict[int, list[Span]] = {}
        for index, part in enumerate(self.parts):
            wanted = reader.kv_heads(part.heads)
            head = wanted.start
            while head in wanted:
                holders = [source for source in ranks if head in source.kv_heads(part.heads)]
                source = holders[reader.number % len(holders)]
                held = source.kv_heads(part.heads)
                count = min(held.stop, wanted.stop) - head
                remote = self.offsets(source)[index] + (head - held.start) * part.head_bytes
                local = self.offsets(reader)[index] + (head - wanted.start) * part.head_bytes
                spans.setdefault(source.number, []).append(Span(remote, local, count * part.head_bytes))
                head += count
        return spans
