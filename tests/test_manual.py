"""docs/models.md lists what the registries hold, and no more."""

import re
from pathlib import Path

from pdspec.models.registry import families
from pdspec.quant.registry import formats
from pdspec.spec.registry import drafts
from pdspec.vision.registry import towers

ROOT = Path(__file__).resolve().parent.parent


def table_under(heading):
    """Each row's cells, without the header."""
    section = (ROOT / "docs/models.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]


def names_in(cells):
    return {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}


def is_ours(registered):
    """Another test may have loaded a plugin."""
    return registered.__module__.startswith("pdspec.")


def test_the_families_are_listed_with_their_mtp_layers_and_images():
    rows = table_under("Supported families")
    ours = {name: family for name, family in families().items() if is_ours(family)}
    assert names_in(row[1] for row in rows) == set(ours)
    assert names_in(row[1] for row in rows if "MTP" in row[2]) == {name for name in ours if ours[name].mtp}
    assert names_in(row[1] for row in rows if "images" in row[2]) == set(ours) & set(towers())


def test_the_weight_formats_are_listed():
    ours = {name for name, factory in formats().items() if is_ours(factory)}
    assert names_in(row[0] for row in table_under("Weight formats")) == ours


def test_the_drafters_are_listed():
    ours = {algorithm for draft in drafts() if is_ours(draft) for algorithm in draft.algorithms}
    assert names_in(row[0] for row in table_under("Drafters")) == {"NGRAM", *ours}
