"""The memory that is worked out from configs, against what loading really takes."""

import json
from pathlib import Path

import pytest
import torch

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.footprint import read_footprint
from pdspec.runner.load import load_runner
from tests.support import heads
from tests.support.checkpoints import random_model, save
from tests.support.cluster import make_config
from tests.support.networks import load
from tests.support.ranks import on_ranks


class Counting(ReferenceKernels):
    packed = 0

    def pack(self, weight, bias=None, gate=None):
        self.packed += weight.nbytes
        return super().pack(weight, bias, gate)


@pytest.mark.parametrize("rank", [Rank(), Rank(0, 3), Rank(1, 3)], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_a_target_and_a_standalone_draft_are_counted_exactly(tmp_path, tiny_draft, rank, tied):
    folder = save(tmp_path, random_model(tie_word_embeddings=tied))

    def load_both(group):
        kernels = Counting(group=group)
        load(folder, kernels)
        load(tiny_draft, kernels)
        return kernels

    kernels = on_ranks(rank.size, load_both)[rank.number]
    footprint = read_footprint(make_config(folder, f"--dtype float32 --speculative-draft-model {tiny_draft}"), rank)
    norms = 2 * 5 * 64 * 4  # networks, norms, and float32 values in each
    assert footprint.weight_bytes == kernels.packed + norms
    assert footprint.token_bytes == 2 * 2 * 2 * len(rank.kv_heads(2)) * 16 * 4  # networks, layers, keys and values


def test_a_head_is_counted_from_its_config_alone(tiny, tmp_path):
    raw = heads.LAYER | {"draft_vocab_size": 201, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = heads.save_head(tmp_path / "head", raw, heads.random_tensors(heads.LAYER, "midlayer", True, draft_vocab=201))
    config = make_config(tiny, f"--speculative-draft-model {head}")
    with_head = Counting()
    load_runner(config, with_head, check=False)
    alone = Counting()
    load(tiny, alone, torch.bfloat16)
    norms = 4 * 64 * 4
    counted = read_footprint(config, Rank()).weight_bytes - read_footprint(make_config(tiny), Rank()).weight_bytes
    assert counted == with_head.packed - alone.packed + norms


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_looked_for(tiny, tmp_path, ranks):
    raw = json.loads(Path(tiny, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"intermediate_size": 10**11}))
    with pytest.raises(ConfigError, match=r"does not fit: its weights need 76800\.0 GB in bfloat16, and cpu has"):
        load_runner(make_config(tmp_path), ReferenceKernels(group=Group(Rank(0, ranks))))
