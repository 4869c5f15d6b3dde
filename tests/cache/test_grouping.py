"""How the layers of published models are dealt into page tables."""

import pytest

from pdspec.cache.grouping import group_layers, one_table
from pdspec.cache.spec import Paged


def kinds_of(windows):
    return [Paged(1, 1, window).kind for window in windows]


def gemma3(layers, window=1024):
    return [0 if layer % 6 == 5 else window for layer in range(layers)]


MODELS = {
    "gemma3-1b": (gemma3(26, 512), 32768),
    "gemma3-4b": (gemma3(34), 131072),
    "gemma3-27b": (gemma3(62), 131072),
    "mistral": ([4096] * 32, 32768),
    "ministral": ([0, 32768, 32768, 32768] * 9, 131072),
    "two-windows": ([0, 128, 2048, 128] * 6, 32768),
}


@pytest.mark.parametrize("draft_layers", [0, 1.01])
@pytest.mark.parametrize("model", MODELS)
def test_each_layer_has_a_place_that_keeps_its_window_and_long_requests_gain_more_than_short_ones_lose(
    model, draft_layers
):
    windows, positions = MODELS[model]
    kinds = kinds_of(windows)
    tables = group_layers(kinds, 16, positions, draft_layers)
    assert len(set(tables.places)) == len(windows)
    for kind, place in zip(kinds, tables.places, strict=True):
        assert tables.kinds[place.table].name in (kind.name, "full")
    if draft_layers:
        assert tables.kinds[0].name == "full"

    pages = positions // 16
    page_share = (tables.layers_per_page + draft_layers) / (len(windows) + draft_layers)
    assert page_share * tables.count <= 4 / 3
    assert page_share * tables.live_pages(pages - 1, pages) / pages < 0.5


def test_an_all_windowed_model_without_a_draft_has_one_table_that_slides():
    assert str(group_layers(kinds_of([64] * 3), 16, 4096)) == "window 64 [0, 1, 2]"


@pytest.mark.parametrize(
    ("windows", "draft_layers"),
    [([0] * 8, 0), ([0, 4096] * 4, 0), ([0, 64] * 4, 8)],
    ids=["no windows", "a window as long as the context", "a draft as large as the target"],
)
def test_a_model_that_would_gain_nothing_keeps_one_full_table(windows, draft_layers):
    assert group_layers(kinds_of(windows), 16, 4096, draft_layers) == one_table(8, 16)
