"""Deals a model's layers into page tables.

Few layers to a page let more of them free their pages. But a table's last page may have room for
layers that do not exist, and every page has room for the draft model's state, which only the first
table uses. Short requests pay for that room.
"""

from collections.abc import Sequence

from pdspec.cache.full import FullAttention
from pdspec.cache.kind import CacheKind
from pdspec.cache.tables import PageTables, Place

_MAX_TABLES = 8  # the host's work for each page of tokens grows with their number
_MAX_OVERHEAD = 4 / 3  # of a short request's memory, against one table for all layers


def group_layers(kinds: Sequence[CacheKind], page_size: int, max_positions: int, draft_layers: float = 0) -> PageTables:
    """The grouping with the least product of a short and the longest request's memory.

    `kinds` has one for each layer. `draft_layers` is the size of a draft model's part of a page, in
    layers of the target. The result does not depend on --context-length, in which peers may differ.
    """
    full = FullAttention()
    kinds = [kind if kind.first_live_token(max_positions - 1) else full for kind in kinds]
    pages = -(-max_positions // page_size)

    def short_cost(tables: PageTables) -> float:
        return (tables.layers_per_page + draft_layers) * tables.count

    def cost(tables: PageTables) -> float:
        long_cost = (tables.layers_per_page + draft_layers) * tables.live_pages(pages - 1, pages)
        return short_cost(tables) * long_cost

    candidates = [one_table(len(kinds), page_size)]
    limit = _MAX_OVERHEAD * short_cost(candidates[0])
    for layers_per_page in range(len(kinds), 0, -1):  # so that fewer tables win a tie
        tables = _deal(kinds, page_size, layers_per_page, needs_full=draft_layers > 0)
        if tables.frees_pages and tables.count <= _MAX_TABLES and short_cost(tables) <= limit:
            candidates.append(tables)
    return min(candidates, key=cost)


def one_table(layers: int, page_size: int) -> PageTables:
    """Every layer keeps every token."""
    return PageTables(page_size, (FullAttention(),), tuple(Place(0, layer) for layer in range(layers)))


def _deal(kinds: Sequence[CacheKind], page_size: int, layers_per_page: int, needs_full: bool) -> PageTables:
    """The full tables come first. Any layer can live in one, so others fill their spare room."""
    full = FullAttention()
    table_kinds: list[CacheKind] = []
    members: list[list[int]] = []
    if needs_full:
        table_kinds.append(full)
        members.append([])

    order = list(dict.fromkeys([full, *kinds]))
    for layer in sorted(range(len(kinds)), key=lambda layer: order.index(kinds[layer])):
        has_room = bool(members) and len(members[-1]) < layers_per_page
        if not has_room or table_kinds[-1] not in (full, kinds[layer]):
            table_kinds.append(kinds[layer])
            members.append([])
        members[-1].append(layer)

    places = {
        layer: Place(table, place) for table, layers in enumerate(members) for place, layer in enumerate(sorted(layers))
    }
    return PageTables(page_size, tuple(table_kinds), tuple(places[layer] for layer in range(len(kinds))))
