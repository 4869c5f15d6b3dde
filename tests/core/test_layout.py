import itertools

import pytest

from pdspec.core.layout import PageLayout, Part, Rank

LAYOUT = PageLayout(
    (Part("target", "bfloat16", 5, (3,)), Part("draft", "float32", 2, (5,)), Part("state", "float32", 1, (7,)))
)


def page(rank):
    """What each byte of a rank's page holds."""
    contents = [None] * LAYOUT.page_bytes(rank)
    for part, start in zip(LAYOUT.parts, LAYOUT.offsets(rank), strict=False):
        held = list(itertools.product([part.name], rank.kv_heads(part.heads), range(part.head_bytes)))
        contents[start : start + len(held)] = held
    return contents


@pytest.mark.parametrize("sources", range(1, 9))
def test_each_rank_reads_exactly_its_own_heads_from_any_number_of_ranks(sources):
    for reader in (Rank(number, size) for size in range(1, 9) for number in range(size)):
        filled = [None] * LAYOUT.page_bytes(reader)
        for source, spans in LAYOUT.spans(reader, sources).items():
            for remote, local, size in spans:
                assert not any(filled[local : local + size])
                filled[local : local + size] = page(Rank(source, sources))[remote : remote + size]
        assert filled == page(reader)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (15, 5), (28, 4), (9, 3), (8, 1)])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(heads, kv_heads):
    for size in range(1, 9):
        ranks = [Rank(number, size) for number in range(size)]
        assert [head for rank in ranks for head in rank.query_heads(heads, kv_heads)] == list(range(heads))
        for rank in ranks:
            read = {head // (heads // kv_heads) for head in rank.query_heads(heads, kv_heads)}
            assert read == set(rank.kv_heads(kv_heads))


@pytest.mark.parametrize(("readers", "sources"), [(8, 4), (4, 8), (8, 8), (3, 2), (1, 8)])
def test_each_rank_reads_one_copy_of_latent_pages_and_the_sources_share_the_work(readers, sources):
    layout = PageLayout((Part("target", "bfloat16", 1, (61, 1, 16, 576)),))
    served = [0] * sources
    for number in range(readers):
        ((source, spans),) = layout.spans(Rank(number, readers), sources).items()
        assert spans == [(0, 0, layout.page_bytes(Rank()))]
        served[source] += 1
    assert max(served) - min(served) <= 1
