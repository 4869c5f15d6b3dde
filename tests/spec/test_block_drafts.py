"""Block drafters: what is recognised, what is refused, and the trees. tests/formats compares their logits."""

import json
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.config import TreeShape
from pdspec.core.errors import ConfigError
from pdspec.core.request import Request, Sampling
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.cli import main
from pdspec.runner.sizes import Sizes
from pdspec.spec.block.drafter import BlockDrafter
from tests.support import blocks, formats
from tests.support.checkpoints import VOCAB, random_model, save
from tests.support.client import random_prompt
from tests.support.cluster import make_config
from tests.support.offline import start, steps_of

PROMPT = random_prompt(19)
CONFIGS = {
    "dflash": blocks.config_of("z-lab"),
    "dflash2": blocks.config_of("z-lab", **blocks.DFLASH2),
    "dspark": blocks.config_of("DeepSpec", **blocks.DSPARK),
    "reduced": blocks.config_of("speculators", draft_vocab_size=200),
    "recurrent": blocks.config_of("speculators", markov_head_type="rnn", **blocks.DSPARK),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save(tmp_path_factory.mktemp("target"), random_model(num_hidden_layers=3), torch.float32)


def sizes_of(target, draft, flags=""):
    return Sizes.read(make_config(target, f"--speculative-draft-model-path {draft} {flags}"), ReferenceKernels("meta"))


def refusal(target, draft, capsys, flags=""):
    assert main(f"serve --dry-run --model {target} --speculative-draft-model-path {draft} {flags}".split()) == 2
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "algorithm", "dialect", "depth"),
    [
        ("dflash", "DFLASH", "DFlash, z-lab layout", 4),
        ("dflash2", "DFLASH", "DFlash2, z-lab layout", 4),
        ("dspark", "DSPARK", "DSpark, DeepSpec layout", 5),
        ("reduced", "DFLASH", "DFlash, speculators layout", 4),
        ("recurrent", "DSPARK", "DSpark, speculators layout", 5),
    ],
)
def test_a_draft_is_recognised_whatever_its_architecture_says(target, tmp_path, name, algorithm, dialect, depth):
    sizes = sizes_of(target, blocks.write(tmp_path, CONFIGS[name]))
    assert (sizes.draft.algorithm, sizes.draft.dialect) == (algorithm, dialect)
    assert sizes.tree == TreeShape(depth, 4, 16)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark", {"vocab_size": 300}, f"vocab_size is 300, but the target's is {VOCAB}"),
        ("dspark", {"num_target_layers": 36}, "num_target_layers is 36, but the target's is 3"),
        ("dspark", {"hidden_size": 128}, "hidden_size is 128, but the target's is 64"),
        ("dspark", {"target_layer_ids": [0, 3]}, "target_layer_ids is [0, 3], but the target has 3 layers"),
        ("dspark", {"target_layer_ids": [-2, 1]}, "target_layer_ids is [-2, 1], but the target has 3 layers"),
        ("dspark", {"target_layer_ids": "0,1"}, "target_layer_ids must be a list"),
        ("dspark", {"target_layer_ids": [0, 1, 2]}, "fc.weight is [64, 128]"),
        ("reduced", {"aux_hidden_state_layer_ids": [1, 4]}, "aux_hidden_state_layer_ids is [1, 4]"),
        ("dspark", {"mask_token_id": VOCAB}, f"mask_token_id is {VOCAB}, but the target has {VOCAB} tokens"),
        ("dspark", {"mask_token_id": -1}, "mask_token_id"),
        ("dspark", {"mask_token_id": None}, "mask_token_id"),
        ("dspark", {"block_size": 64}, "block_size is 64, but must be at most 63"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type is 'lstm'"),
        ("dspark", {"pdspec": {"format": 2, "token_map": [1]}}, "pdspec.format is 2"),
        ("dspark", {"pdspec": {"format": 1, "token_map": [1, VOCAB]}}, "token_map must give distinct target ids"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(target, tmp_path, capsys, name, changes, message):
    draft = blocks.write(tmp_path, CONFIGS[name])
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    assert message in refusal(target, draft, capsys)


@pytest.mark.parametrize("name", ["dflash2", "dspark", "reduced"])
def test_every_missing_tensor_is_refused_by_name(target, tmp_path, capsys, name):
    for tensor in blocks.random_tensors(CONFIGS[name]):
        if tensor != "t2d" and not tensor.startswith("layers.0."):
            draft = blocks.write(tmp_path, CONFIGS[name])
            formats.change_tensors(draft, {tensor: None})
            assert tensor in refusal(target, draft, capsys)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("dflash", "--speculative-num-steps 5", "the draft's block_size gives 4 draft tokens"),
        ("dflash", "--speculative-algorithm DSPARK", "are DFLASH's"),
        ("dspark", "--speculative-algorithm EAGLE3", "are DSPARK's"),
    ],
)
def test_flags_that_the_draft_cannot_honour_are_refused(target, tmp_path, capsys, name, flags, message):
    assert message in refusal(target, blocks.write(tmp_path, CONFIGS[name]), capsys, flags)


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_token_map_takes_columns_of_the_logits(target, tmp_path, name):
    draft = blocks.write(tmp_path / "draft", CONFIGS[name])
    ids = list(range(1, VOCAB, 3))
    (tmp_path / "map.json").write_text(json.dumps(ids))
    full = blocks.drafted_chains(target, draft, PROMPT)[0]
    reduced = blocks.drafted_chains(target, draft, PROMPT, token_map=str(tmp_path / "map.json"))[0]
    assert_close(reduced.logits[0], full.logits[0, ids])
    assert reduced.tokens == [ids[column] for column in reduced.logits.argmax(1)]


def test_a_token_map_beside_d2t_is_refused(target, tmp_path):
    (tmp_path / "map.json").write_text("[1, 2, 3, 4]")
    with pytest.raises(ConfigError, match="d2t reduces its own"):
        sizes_of(target, blocks.write(tmp_path, CONFIGS["reduced"]), f"--speculative-token-map {tmp_path}/map.json")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_draft_is_near_the_draft(target, tmp_path, name):
    draft = blocks.write(tmp_path, CONFIGS[name])
    exact = blocks.drafted_chains(target, draft, PROMPT)[0].logits[0]
    rounded = blocks.drafted_chains(target, draft, PROMPT, quantization="int8")[0].logits[0]
    errors = (rounded - exact)[exact.isfinite() & rounded.isfinite()].abs()
    assert 0 < errors.max() < 0.05 * exact[exact.isfinite()].abs().max()


@pytest.mark.parametrize("name", ["dflash", "dflash2", "recurrent"])
def test_a_tree_is_the_likeliest_paths_each_conditioned_on_its_own_ancestors(target, tmp_path, monkeypatch, name):
    """Against a search of every path, which runs the heads one node at a time."""
    shape = "--speculative-num-steps 3 --speculative-eagle-topk 6 --speculative-num-draft-tokens 7"
    config = CONFIGS[name] | {"output_multiplier": 3.0}
    flags = f"--speculative-draft-model-path {blocks.write(tmp_path, config)} {shape} --no-speculative-adaptive"
    engine, loaded = start(make_config(target, f"{flags} --dtype float32"), NativeKernels(1))
    monkeypatch.setattr("pdspec.spec.block.drafter._with_confidence", lambda logprobs, confidence: logprobs)
    propose = BlockDrafter.propose
    depths = []

    def checked(self, req_indices, last_hidden, steps):
        network = self._network
        with mock.patch.object(network, "logits", wraps=network.logits) as logits_of:
            trees, accept_probs = propose(self, req_indices, last_hidden, steps)
        hidden = logits_of.call_args.args[0]
        anchor = int(loaded.states.tokens[req_indices[0], loaded.states.lengths[req_indices[0]]])
        best = sorted(all_paths(network, hidden, (anchor,), 1.0, None), reverse=True)[:6]

        paths = [(anchor,)]
        for token, parent in zip(trees.tokens[0, 1:].tolist(), trees.parents[0, 1:].tolist(), strict=True):
            paths.append((*paths[parent], token))
        assert paths[1:] == [path for _, path in best]
        assert_close(accept_probs[0], torch.tensor([prob for prob, _ in best]), atol=1e-4, rtol=0)
        depths.append(int(trees.depths.max()))
        return trees, accept_probs

    monkeypatch.setattr(BlockDrafter, "propose", checked)
    steps_of(engine, [Request(tuple(PROMPT), len(PROMPT), Sampling(5))])
    assert max(depths) > 1


def all_paths(network, hidden, path, prob, state):
    """Each continuation of `path` that could be among the best six, with its probability."""
    row = hidden[len(path) - 1 : len(path)]
    logits = network.logits(row)
    if network.conditions:
        logits, _, state = network.condition(logits, row, torch.tensor(path[-1:]), state)
    for child_prob, token in zip(*(each.tolist() for each in logits[0].softmax(0).topk(6)), strict=True):
        yield prob * child_prob, (*path, token)
        if len(path) < len(hidden):
            yield from all_paths(network, hidden, (*path, token), prob * child_prob, state)
