"""The table of attention's tile sizes."""

import json

import pytest
import torch

SHAPE = (4, 128, 16, torch.bfloat16)


@pytest.fixture
def tiles():
    return pytest.importorskip("pdspec.kernels.triton.tiles")


def test_winners_are_read_by_the_next_start_for_their_shape_only(tiles, device, tmp_path, caplog):
    shape = tiles.AttentionShape(*SHAPE)
    winner = tiles.candidates(shape)[-1]
    assert winner not in tiles.defaults(shape)
    tiles.TileTable(device, tmp_path).save(shape, [winner])

    table = tiles.TileTable(device, tmp_path)
    assert table.tilings(shape) == [*tiles.defaults(shape)[:-1], winner]
    other = shape._replace(dtype=torch.float16)
    assert table.tilings(other) == tiles.defaults(other)
    assert "Ignoring" not in caplog.text
    with pytest.raises(ValueError, match="not a candidate"):
        table.save(shape, [winner._replace(keys=48)])


DAMAGE = {
    "cut short": lambda saved: json.dumps(saved)[:-9],
    "another type": lambda saved: "[3]",
    "another Triton": lambda saved: json.dumps(saved | {"key": saved["key"] | {"triton": "3.0.0"}}),
    "another format": lambda saved: json.dumps(saved | {"key": saved["key"] | {"format": 0}}),
    "a size missing": lambda saved: json.dumps(saved | {"tilings": saved["tilings"][1:]}),
    "unknown tiles": lambda saved: json.dumps(saved | {"tilings": [each | {"keys": 48} for each in saved["tilings"]]}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_stale_table_is_ignored_and_named(tiles, device, tmp_path, caplog, damage):
    shape = tiles.AttentionShape(*SHAPE)
    file = tiles.TileTable(device, tmp_path).save(shape, tiles.candidates(shape)[-1:])
    file.write_text(DAMAGE[damage](json.loads(file.read_text())))
    assert tiles.TileTable(device, tmp_path).tilings(shape) == tiles.defaults(shape)
    assert f"Ignoring {file}" in caplog.text
