"""A model's loading on several tensor-parallel ranks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pdspec.kernels.reference import ReferenceKernels
from tests.support.checkpoints import random_model, save
from tests.support.networks import load
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("options", [{"tie_word_embeddings": True}, {"attention_bias": True, "num_key_value_heads": 1}])
def test_a_model_has_one_digest_on_any_number_of_ranks(tmp_path, options):
    save(tmp_path, random_model(**options))
    expected = load(tmp_path).digest
    for size in (2, 3, 4):
        digests = on_ranks(size, lambda group: load(tmp_path, ReferenceKernels(group=group)).digest)
        assert digests == [expected] * size


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's count of each thread's reads")
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_rank_reads_its_share_of_the_file(tmp_path, size):
    save(tmp_path, random_model(num_hidden_layers=8, num_key_value_heads=4, intermediate_size=512))
    file_bytes = (tmp_path / "model.safetensors").stat().st_size
    load(tmp_path, ReferenceKernels())  # so that what it imports is not counted

    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    def share_read(group):
        before = bytes_read()
        load(tmp_path, ReferenceKernels(group=group))
        return (bytes_read() - before) / file_bytes

    # Every rank also reads the header, the norms and all of the embedding, which are 3% of this file.
    assert on_ranks(size, share_read) == [pytest.approx(1 / size + 0.02, abs=0.025)] * size


def test_ranks_past_the_end_of_a_small_vocabulary_hold_only_padding(tmp_path):
    save(tmp_path, random_model(vocab_size=5, bos_token_id=0, eos_token_id=1))
    full = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    models = on_ranks(4, lambda group: load(tmp_path, ReferenceKernels(group=group), full.dtype).model)
    shares = [model.lm_head.matrix.data for model in models]
    assert torch.equal(torch.cat(shares), torch.cat([full, full.new_zeros(3, 64)]))
