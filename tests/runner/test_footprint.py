"""The memory that is worked out from configs, against what loading really takes."""

import pytest
import torch

from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.footprint import read_footprint
from pdspec.spec.registry import DraftCheckpoint
from tests.models.test_model_files import load
from tests.support import heads
from tests.support.checkpoints import random_model, save
from tests.support.cluster import make_config


class Lonely(Group):
    def gather_objects(self, own):
        return [own]


class Counting(ReferenceKernels):
    packed = 0

    def pack(self, weight, bias=None, gated=False):
        self.packed += weight.nbytes
        return super().pack(weight, bias, gated)


@pytest.mark.parametrize("rank", [Rank(), Rank(0, 3), Rank(1, 3)], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_a_target_and_a_standalone_draft_are_counted_exactly(tmp_path, tiny_draft, rank, tied):
    folder = save(tmp_path, random_model(tie_word_embeddings=tied))
    kernels = Counting(group=Lonely(rank))
    load(folder, kernels)
    load(tiny_draft, kernels)
    footprint = read_footprint(make_config(folder, f"--dtype float32 --speculative-draft-model {tiny_draft}"), rank)
    assert footprint.weight_bytes == kernels.packed
    assert footprint.token_bytes == 2 * 2 * 2 * len(rank.kv_heads(2)) * 16 * 4  # networks, layers, keys and values


def test_most_of_a_head_is_counted_and_never_too_much(tiny, tmp_path):
    raw = heads.LAYER | {"draft_vocab_size": 201, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = heads.save_head(tmp_path / "head", raw, heads.random_tensors(heads.LAYER, "midlayer", True, draft_vocab=201))
    config = make_config(tiny, f"--speculative-draft-model {head}")
    target = load(tiny, ReferenceKernels(), torch.bfloat16)
    kernels = Counting()
    DraftCheckpoint(config.speculation.draft, target.config, torch.bfloat16).load(target, kernels, 200)
    counted = read_footprint(config, Rank()).weight_bytes - read_footprint(make_config(tiny), Rank()).weight_bytes
    assert 0.6 * kernels.packed < counted <= kernels.packed
