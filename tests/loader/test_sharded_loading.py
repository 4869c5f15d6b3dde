"""What each tensor-parallel rank reads and hashes. Threads stand in for the ranks' processes."""

import collections
import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.linear import Loader
from pdspec.loader import checkpoint as weights
from tests.models.test_model_files import load
from tests.support.checkpoints import random_model, save


def load_on_ranks(folder, size, **options):
    barrier = threading.Barrier(size, timeout=60)
    offered = [None] * size

    class Threads(Group):
        def gather_objects(self, own):
            offered[self.rank.number] = own
            barrier.wait()
            return offered

    def load_rank(number):
        return load(folder, ReferenceKernels(group=Threads(Rank(number, size))), **options)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(load_rank, range(size)))


def released_digest(tensors, dtype):
    """Workers of two releases fail over to each other only while this stays as it is."""
    digests = [
        (name, xxhash.xxh3_128_hexdigest(tensor.to(dtype).view(torch.uint8).numpy().tobytes()))
        for name, tensor in tensors.items()
    ]
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{"tie_word_embeddings": True}, {"attention_bias": True, "num_key_value_heads": 1}])
def test_the_digest_is_the_released_one_on_any_number_of_ranks(tmp_path, size, dtype, options):
    save(tmp_path, random_model(**options))
    expected = released_digest(load_file(tmp_path / "model.safetensors"), dtype)
    assert [rank.digest for rank in load_on_ranks(tmp_path, size, dtype=dtype)] == [expected] * size


def test_pickled_and_dummy_weights_keep_their_digests_on_ranks(tiny, tmp_path):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    torch.save(load_file(Path(tiny, "model.safetensors")), tmp_path / "pytorch_model.bin")
    assert load_on_ranks(tmp_path, 2)[1].digest == load(tiny).digest
    assert load_on_ranks(tiny, 2, dummy=True)[1].digest == "6069cfe1a44193c7"


@pytest.mark.parametrize("size", [1, 4])
def test_a_rank_reads_its_slices_and_its_share_of_the_hashing(tmp_path, monkeypatch, size):
    save(tmp_path, random_model(num_hidden_layers=8, num_key_value_heads=4))
    total = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    read = collections.Counter()
    hashed = collections.Counter()
    real_read = weights._Safetensors.read
    real_digest = weights.digest

    def counted_read(file, name, own):
        tensor = real_read(file, name, own)
        read[threading.get_ident()] += tensor.nbytes
        return tensor

    def counted_digest(tensor):
        hashed[threading.get_ident()] += tensor.nbytes
        return real_digest(tensor)

    monkeypatch.setattr(weights._Safetensors, "read", counted_read)
    monkeypatch.setattr(weights, "digest", counted_digest)
    load_on_ranks(tmp_path, size, dtype=torch.bfloat16)
    if size == 1:
        assert [*read.values(), *hashed.values()] == [total, total]
    else:  # every rank also has the whole embedding, which is a twentieth of this model
        assert max(read.values()) < 0.6 * total
        assert max(hashed.values()) < 0.35 * total


def test_ranks_past_the_end_of_a_small_vocabulary_hold_only_padding(tmp_path):
    save(tmp_path, random_model(vocab_size=5, bos_token_id=0, eos_token_id=1))
    whole = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    shares = []
    for number in range(4):
        loader = Loader(weights.Checkpoint(tmp_path, whole.dtype), ReferenceKernels(group=Group(Rank(number, 4))))
        shares.append(loader.output("lm_head", 5, 64)._matrix.data)
    assert torch.equal(torch.cat(shares), torch.cat([whole, whole.new_zeros(3, 64)]))
