"""Where a request's recurrent state lies in its pages, and which bytes move between two parallel layouts.

A state takes pages from the same pool as KV. Each key head has one record of float32 values:

    matrices  [layers, group, key_dim, value_dim]
    windows   [layers, conv_size - 1, channels]       the convolution's latest inputs, oldest first
    inputs    [layers, nodes, channels + 2 * group]   of the tree that is being verified

A page is [this rank's key heads, page_floats], and holds the next part of each record. The matrices
and the windows are the state itself, so a snapshot or a KV transfer needs only the first pages.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Pieces, Rank, Span

_FLOAT_BYTES = 4


@dataclass(frozen=True, slots=True)
class StateLayout:
    config: DeltaNetConfig
    nodes: int  # of the widest tree
    page_floats: int  # a multiple of value_dim, so that no row of a matrix is cut

    @classmethod
    def fit(cls, config: DeltaNetConfig, nodes: int, page: PageLayout, ranks: int) -> "StateLayout":
        """Fills the pages of the rank that has the least room for each of its heads."""
        everyone = [Rank(number, ranks) for number in range(ranks)]
        head_bytes = min(page.page_bytes(rank) // len(rank.share(config.key_heads)) for rank in everyone)
        rows = head_bytes // (config.value_dim * _FLOAT_BYTES)
        if not rows:
            raise ConfigError("a page is too small to hold a part of the recurrent state; raise --page-size")
        return cls(config, nodes, rows * config.value_dim)

    @property
    def matrix_floats(self) -> int:
        """This and the next two are of one key head in one layer."""
        return self.config.group * self.config.key_dim * self.config.value_dim

    @property
    def window_floats(self) -> int:
        return (self.config.conv_size - 1) * self.config.channels

    @property
    def node_floats(self) -> int:
        return self.config.channels + 2 * self.config.group

    @property
    def windows_start(self) -> int:
        return len(self.config.layers) * self.matrix_floats

    @property
    def inputs_start(self) -> int:
        return self.windows_start + len(self.config.layers) * self.window_floats

    @property
    def state_bytes(self) -> int:
        """Of the state itself, over all ranks."""
        return self.config.key_heads * self.inputs_start * _FLOAT_BYTES

    @property
    def snapshot_pages(self) -> int:
        return -(-self.inputs_start // self.page_floats)

    @property
    def pages(self) -> int:
        """Of a running request."""
        floats = self.inputs_start + len(self.config.layers) * self.nodes * self.node_floats
        return -(-floats // self.page_floats)

    def pieces(self, reader: Rank, source: "StateLayout", holder: Rank) -> list[Pieces]:
        """What `reader` takes from `holder`, a rank of a worker with the `source` layout.

        Pages are given by their place in the state's list. Those that are cut alike go together.
        """
        ours = reader.share(self.config.key_heads)
        theirs = holder.share(self.config.key_heads)
        heads = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if not heads:
            return []
        end = self.inputs_start
        cuts = sorted({*range(0, end, self.page_floats), *range(0, end, source.page_floats), end})
        pages: dict[tuple[Span, ...], list[tuple[int, int]]] = defaultdict(list)
        for start, stop in pairwise(cuts):
            remote_page, remote_offset = divmod(start, source.page_floats)
            local_page, local_offset = divmod(start, self.page_floats)
            spans = [
                Span(
                    remote=((head - theirs.start) * source.page_floats + remote_offset) * _FLOAT_BYTES,
                    local=((head - ours.start) * self.page_floats + local_offset) * _FLOAT_BYTES,
                    size=(stop - start) * _FLOAT_BYTES,
                )
                for head in heads
            ]
            pages[_joined(spans)].append((remote_page, local_page))
        return [
            Pieces([remote for remote, _ in pairs], [local for _, local in pairs], spans)
            for spans, pairs in pages.items()
        ]


def _joined(spans: Sequence[Span]) -> tuple[Span, ...]:
    """As one, if they lie end to end in both pages. They are evenly spaced."""
    first = spans[0]
    last = spans[-1]
    size = len(spans) * first.size
    if last.remote + last.size - first.remote == size == last.local + last.size - first.local:
        return (first._replace(size=size),)
    return tuple(spans)
