"""Reading slices of a checkpoint, checking it from its headers, and its digest."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pdspec.core.errors import ConfigError
from pdspec.loader import checkpoint, files
from pdspec.loader.checkpoint import Checkpoint, Weights
from pdspec.quant.interface import StoredTensor
from tests.support.ranks import on_ranks

SHAPES = {"up.weight": (13, 10), "down.weight": (10, 13), "experts.weight": (3, 5, 7), "norm.weight": (10,)}
STORED = {name: StoredTensor(shape) for name, shape in SHAPES.items()}
FORMS = ["safetensors", "sharded safetensors", "bin", "sharded bin", "old bin"]
GOLDEN = "0ac775b81da88da0"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(checkpoint, "_BLOCK_ELEMENTS", 40)


def tensors():
    """Exact in bfloat16, and independent of any random generator."""
    made = {}
    for name, shape in SHAPES.items():
        values = (torch.arange(math.prod(shape)) * 37 + len(name)) % 251 - 125
        made[name] = (values / 64).view(shape).bfloat16()
    return made


def write(folder, content, form="safetensors"):
    folder.mkdir(exist_ok=True)
    stem, suffix = "model", "safetensors"
    if form.endswith("bin"):
        stem, suffix = "pytorch_model", "bin"
    shards = {f"{stem}.{suffix}": content}
    if form.startswith("sharded"):
        shards = {
            f"{stem}-{number:05}-of-{len(content):05}.{suffix}": {name: tensor}
            for number, (name, tensor) in enumerate(content.items(), 1)
        }
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for file, shard in shards.items():
        if suffix == "bin":
            torch.save(shard, folder / file, _use_new_zipfile_serialization=form != "old bin")
        else:
            save_file(shard, folder / file)
    return folder


def share(rank, total):
    run = rank.share(total)
    return slice(run.start, run.stop)


def load_on_ranks(folder, size=1, dtype=torch.bfloat16):
    """Each rank's digest and the bytes that it read. All ranks take the norm in full."""

    def load(group):
        weights = Checkpoint(folder, dtype)
        weights.take("up.weight", 13, 10, own=(share(group.rank, 13),))
        weights.take("down.weight", 10, 13, own=(slice(None), share(group.rank, 13)))
        weights.take("experts.weight", 3, 5, 7, own=(slice(None), share(group.rank, 5)))
        weights.take("norm.weight", 10)
        return weights.finish(group), weights.bytes_read

    return on_ranks(size, load)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "own",
    [(), (slice(1, 3),), (slice(None), slice(2, 4)), (slice(1, 3), slice(1, 4), slice(2, 7)), (slice(3, 3),)],
    ids=str,
)
def test_a_slice_has_the_saved_values_and_costs_its_own_bytes(tmp_path, form, own):
    expected = tensors()["experts.weight"][own]
    weights = Checkpoint(write(tmp_path, tensors(), form), torch.float32)
    taken = weights.take("experts.weight", 3, 5, 7, own=own)
    assert taken.dtype == torch.float32
    assert torch.equal(taken, expected.float())
    assert taken.untyped_storage().nbytes() == taken.nbytes
    if form != "old bin":
        assert weights.bytes_read == expected.nbytes


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_the_digest_is_the_same_for_any_ranks_and_files(tmp_path, form, size):
    """Workers of two releases fail over to each other only while GOLDEN stays as it is."""
    results = load_on_ranks(write(tmp_path, tensors(), form), size)
    assert [contents for contents, _ in results] == [GOLDEN] * size


def test_the_digest_costs_no_reads(tmp_path):
    total = sum(tensor.nbytes for tensor in tensors().values())
    results = load_on_ranks(write(tmp_path, tensors()), 3)
    assert sum(bytes_read for _, bytes_read in results) == total + 2 * tensors()["norm.weight"].nbytes


@pytest.mark.parametrize(
    "slices",
    [
        [slice(0, 6), slice(0, 6), slice(6, 13), slice(6, 13)],
        [slice(None), slice(0, 6)],
        [slice(0, 8), slice(5, 13)],
        [slice(0, 2), slice(5, 9)],
    ],
    ids=["replicated heads", "one rank has all", "uneven overlap", "gaps"],
)
def test_each_element_counts_once_however_the_slices_overlap(tmp_path, slices):
    write(tmp_path, {"up.weight": tensors()["up.weight"]})

    def load(group, own):
        weights = Checkpoint(tmp_path, torch.bfloat16)
        weights.take("up.weight", 13, 10, own=own)
        return weights.finish(group)

    alone = on_ranks(1, lambda group: load(group, ()))
    assert on_ranks(len(slices), lambda group: load(group, (slices[group.rank.number],))) == alone * len(slices)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_change_of_any_weight_or_of_their_order_changes_the_digest(dtype, tmp_path):
    def digest(tensor):
        save_file({"weight": tensor.contiguous()}, tmp_path / "model.safetensors")
        weights = Checkpoint(tmp_path, dtype)
        weights.take("weight", *tensor.shape)
        return weights.finish()

    original = tensors()["experts.weight"].to(dtype)
    changed = [original.flip(dim) for dim in range(3)] + [original.view(5, 3, 7), -original]
    for index in range(original.numel()):
        copy = original.clone()
        copy.view(-1)[index] *= -1  # the highest bit, which a sum that wraps is likeliest to lose
        changed.append(copy)
    assert len({digest(tensor) for tensor in [original, *changed]}) == len(changed) + 1


def test_the_digest_follows_a_weight_on_the_last_rank_and_the_served_dtype(tmp_path):
    content = tensors()
    assert load_on_ranks(write(tmp_path, content), dtype=torch.float32)[0][0] != GOLDEN
    content["down.weight"][-1, -1] += 1
    assert load_on_ranks(write(tmp_path, content), 2)[0][0] != GOLDEN


def test_made_up_weights_keep_their_values_and_digest():
    def load(group):
        weights = Weights(torch.float32)
        weights.check({"anything": StoredTensor((1,))})
        taken = weights.take("up.weight", 13, 10, own=(share(group.rank, 13),))
        return taken[0, 0].item(), weights.finish(group), weights.bytes_read

    assert on_ranks(2, load)[0] == on_ranks(1, load)[0] == (pytest.approx(0.0124469, abs=1e-6), "de9d36626805fc28", 0)


@pytest.mark.parametrize("form", ["safetensors", "sharded bin"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.weight": None}, "lacks the tensor norm.weight"),
        ({"norm.weight": torch.ones(3)}, r"norm.weight is \[3\], but must be \[10\]"),
        ({"norm.weight": torch.ones(10, dtype=torch.int8)}, "norm.weight is torch.int8, and config.json does not say"),
        (
            {"norm.weight": torch.ones(10).to(torch.float8_e4m3fn)},
            "norm.weight is torch.float8_e4m3fn, and config.json",
        ),
        ({"up.bias": torch.ones(13)}, "does not explain: up.bias"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name_before_any_is_read(tmp_path, form, change, message):
    content = {name: tensor for name, tensor in (tensors() | change).items() if tensor is not None}
    weights = Checkpoint(write(tmp_path, content, form), torch.bfloat16)
    with pytest.raises(ConfigError, match=message):
        weights.check(STORED)
    assert weights.bytes_read == 0


def test_the_check_allows_ignored_tensors_and_integer_tables(tmp_path):
    extra = {"t2d": torch.ones(4, dtype=torch.bool), "d2t": torch.arange(4), "a.rotary_emb.inv_freq": torch.ones(2)}
    weights = Checkpoint(write(tmp_path, tensors() | extra), torch.bfloat16)
    weights.ignore("t2d")
    weights.check(STORED | {"d2t": StoredTensor((4,), raw=True)})
    assert weights.take("d2t", 4, dtype=torch.int64).tolist() == [0, 1, 2, 3]


def test_tensors_are_compared_by_shape_and_value(tmp_path):
    original = tensors()["up.weight"]
    different = original.clone()
    different[-1, -1] += 1
    content = {
        "a": original,
        "wider": original.float(),
        "different": different,
        "reshaped": original.view(10, 13).clone(),
    }
    weights = Checkpoint(write(tmp_path, content), torch.bfloat16)
    assert weights.same("a", "wider")
    assert not weights.same("a", "different")
    assert not weights.same("a", "reshaped")
    with pytest.raises(ConfigError, match="lacks the tensor b"):
        weights.same("a", "b")


def test_renamed_tensors_are_the_same_model(tmp_path):
    content = {f"language_model.{name}": tensor for name, tensor in tensors().items()}
    weights = Checkpoint(write(tmp_path, content | {"vision.weight": torch.ones(2)}), torch.bfloat16)
    weights.rename(lambda name: None if name.startswith("vision") else name.removeprefix("language_model."))
    assert weights.names == set(SHAPES)
    for name, shape in SHAPES.items():
        weights.take(name, *shape)
    assert weights.finish() == GOLDEN


def test_two_tensors_cannot_be_given_one_name(tmp_path):
    weights = Checkpoint(write(tmp_path, tensors()), torch.bfloat16)
    with pytest.raises(ConfigError, match="are both weight"):
        weights.rename(lambda name: "weight")


def test_a_file_that_shrinks_after_it_is_opened_is_named(tmp_path):
    weights = Checkpoint(write(tmp_path, tensors()), torch.bfloat16)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors: it became shorter"):
        weights.take("norm.weight", 10)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_no_file_stays_mapped(tmp_path, monkeypatch, form):
    monkeypatch.setattr(files, "_MAX_MAPPED_BYTES", 100)
    weights = Checkpoint(write(tmp_path, tensors(), form), torch.bfloat16)
    taken = {name: weights.take(name, *shape) for name, shape in SHAPES.items()}
    weights.finish()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(taken, tensors(), rtol=0, atol=0)
