import itertools

import numpy as np
import pytest

from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Part, Rank
from pdspec.core.state_layout import StateLayout

CONFIG = DeltaNetConfig(layers=(0, 1, 2), key_heads=8, value_heads=16, key_dim=5, value_dim=6, conv_size=4)
PAGE = PageLayout((Part("target", "bfloat16", 3, (1, 2, 8, 12)),))


def pages_of(layout, rank):
    """Each value says which head and which place of its record it is."""
    pages = np.full((layout.snapshot_pages, PAGE.page_bytes(rank) // 4), -1, np.int32)
    for index, head in enumerate(rank.share(CONFIG.key_heads)):
        page, offset = np.divmod(np.arange(layout.inputs_start), layout.page_floats)
        pages[page, index * layout.page_floats + offset] = head * 10**6 + np.arange(layout.inputs_start)
    return pages


def test_a_state_arrives_whole_between_any_two_layouts():
    for sources, readers in itertools.product(range(1, 9), repeat=2):
        theirs = StateLayout.fit(CONFIG, 1, PAGE, sources)
        ours = StateLayout.fit(CONFIG, 16, PAGE, readers)
        for reader in (Rank(number, readers) for number in range(readers)):
            expected = pages_of(ours, reader)
            actual = np.full_like(expected, -1).view(np.uint8)
            for holder in (Rank(number, sources) for number in range(sources)):
                held = pages_of(theirs, holder).view(np.uint8)
                for remote, local, spans in ours.pieces(reader, theirs, holder):
                    for start, at, size in spans:
                        actual[local, at : at + size] = held[remote, start : start + size]
            assert np.array_equal(actual.view(np.int32), expected)


def test_equal_layouts_move_a_page_in_one_piece():
    layout = StateLayout.fit(CONFIG, 1, PAGE, 1)
    full, *_ = layout.pieces(Rank(), layout, Rank())
    assert len(full.spans) == 1 and len(full.local) >= layout.snapshot_pages - 1


def test_a_page_that_holds_no_row_of_each_head_is_refused():
    with pytest.raises(ConfigError, match="raise --page-size"):
        StateLayout.fit(CONFIG, 1, PageLayout((Part("target", "bfloat16", 1, (1, 2, 1, 12)),)), 1)
