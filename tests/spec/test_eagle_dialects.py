"""Each dialect's draft logits, through the real step, against a naive implementation."""

import dataclasses
import json
from dataclasses import dataclass, field

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.errors import ConfigError
from pdspec.core.request import Sampling
from pdspec.core.step import NewRequest, PageGrant, SchedulerEntry, SchedulerOutput, Tree
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.load import load_runner
from tests.support.checkpoints import VOCAB, random_model, save
from tests.support.client import random_prompt
from tests.support.cluster import fixed_tree, make_config
from tests.support.heads import LAYER, random_tensors, save_head
from tests.support.naive_eagle import NaiveHead

IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass
class Dialect:
    entering: list | None = None  # None for EAGLE-1
    config: dict = field(default_factory=dict)
    layer: dict = field(default_factory=dict)
    extras: tuple = ()
    draft_vocab: int | None = None
    speculators: bool = False
    pickled: bool = False
    token_map: list | None = None
    meaning: dict = field(default_factory=dict)

    def write(self, folder):
        layer, third = LAYER | self.layer, self.entering is not None
        prefix = "midlayer" if third and not self.speculators else "layers.0"
        tensors = random_tensors(layer, prefix, third, self.extras, self.draft_vocab)
        config = ({"transformer_layer_config": layer} if self.speculators else layer) | self.config
        if self.draft_vocab and self.draft_vocab < VOCAB:
            config |= {"draft_vocab_size": self.draft_vocab}
        flags = fixed_tree(save_head(folder, config, tensors, self.pickled), 4, 2, 12)
        if self.token_map:
            torch.save(self.token_map, folder / "map.pt")
            flags += f" --speculative-token-map {folder}/map.pt"
        return f"{flags} --dtype float32", tensors, layer


DEFAULT = [2, 4, 5]
DIALECTS = {
    "eagle1": Dialect(extras=("embed", "fc_bias"), pickled=True),
    "eagle2-token-map": Dialect(token_map=list(range(250, 3, -3))),
    "eagle1-qwen2": Dialect(layer={"model_type": "qwen2"}, extras=("qkv_bias",)),
    "eagle1-own-head": Dialect(draft_vocab=VOCAB),
    "eagle1-own-head-and-token-map": Dialect(draft_vocab=VOCAB, token_map=list(range(250, 3, -3))),
    "aux-norms-and-fc-bias": Dialect(DEFAULT, extras=("aux_norm", "fc_bias"), draft_vocab=100),
    "full-vocabulary-and-no-head": Dialect(DEFAULT, {"draft_vocab_size": VOCAB}),
    "speculators-windowed": Dialect(
        DEFAULT,
        layer={"sliding_window": 7, "layer_types": ["sliding_attention"]},
        draft_vocab=100,
        speculators=True,
        meaning={"norm_before_residual": True, "window": 7},
    ),
    "windowed": Dialect(DEFAULT, layer={"sliding_window": 3}, draft_vocab=100, meaning={"window": 3}),
    "window-switched-off": Dialect(DEFAULT, layer={"sliding_window": 3, "use_sliding_window": False}, draft_vocab=100),
    "authors": Dialect(DEFAULT, draft_vocab=100, pickled=True),
    "specforge-leaving": Dialect([1, 4, 8], {"eagle_config": {IDS: [0, 3, 7]}}, draft_vocab=70),
    "entering": Dialect(
        [0, 3, 7], {IDS: [0, 3, 7]}, {"rope_scaling": {"type": "linear", "factor": 2}}, draft_vocab=VOCAB
    ),
    "target-head": Dialect(DEFAULT, layer={"model_type": "qwen3"}),
    "narrow": Dialect(DEFAULT, {"target_hidden_size": 64}, {"hidden_size": 40, "head_dim": 24}, ("embed",), 100),
    "fc-norm-and-output": Dialect(DEFAULT, {"norm_output": True}, {}, ("fc_norm",), 90, meaning={"norm_output": True}),
    "speculators": Dialect(DEFAULT, {}, {}, ("embed",), 100, True, meaning={"norm_before_residual": True}),
    "speculators-qwen3": Dialect(
        [1, 2, 6],
        {IDS: [1, 2, 6], "norm_before_residual": False, "norm_before_fc": True},
        {"model_type": "qwen3", "rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        ("qk_norm", "input_norm"),
        100,
        True,
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = random_model(num_hidden_layers=8)
    return model, save(tmp_path_factory.mktemp("deep"), model, torch.float32)


def greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("kernel_set", ["native", "reference"])
def test_logits_match_over_chunks_draft_steps_and_accepted_branches(target, tmp_path, name, kernel_set):
    dialect, (model, folder) = DIALECTS[name], target
    flags, tensors, layer = dialect.write(tmp_path)
    naive = NaiveHead(model, tensors, layer, dialect.entering, **dialect.meaning)
    kernels = NativeKernels(1) if kernel_set == "native" else ReferenceKernels()
    ranked = []
    topk = kernels.topk
    kernels.topk = lambda logits, *rest: ranked.append(logits) or topk(logits, *rest)
    runner = load_runner(make_config(folder, f"{flags} --context-length 64"), kernels, check=False).runner
    ids = dialect.token_map or (
        torch.arange(len(tensors["d2t"])) + tensors["d2t"] if "d2t" in tensors else range(VOCAB)
    )

    def check(output, prefix):
        """Follows the same beam as the drafter, from the naive logits."""
        beam, candidates = [(0.0, [])], []
        for logits in ranked:
            expected = torch.stack([naive.logits(prefix, path)[dialect.token_map or slice(None)] for _, path in beam])
            assert_close(logits, expected, atol=3e-4, rtol=1e-3)
            best = expected.log_softmax(1).topk(2)
            level = [
                (score + float(best.values[row, i]), [*path, int(ids[best.indices[row, i]])])
                for row, (score, path) in enumerate(beam)
                for i in range(2)
            ]
            beam, candidates = sorted(level, reverse=True)[:2], candidates + level
        paths = [[]]
        for token, parent in zip(output.tree.tokens, output.tree.parents, strict=True):
            paths.append([*paths[parent], token])
        assert len(ranked) == 4
        assert paths[1:] == [path for _, path in sorted(candidates, reverse=True)[:11]]
        ranked.clear()

    def run(scheduler_output):
        return runner.launch(dataclasses.replace(scheduler_output, depth=4)).wait()

    text = greedy(model, random_prompt(21), 6)
    new_request = NewRequest(3, text[:21], 0, Sampling(99))
    run(SchedulerOutput.of([new_request], [PageGrant(3, 0, [9, 4, 7])], [SchedulerEntry(3, 13, samples=False)]))
    check(run(SchedulerOutput.of(entries=[SchedulerEntry(3, 8, next_tree_size=11)]))[0], text[:22])
    wrong = [(token + 1) % VOCAB for token in text]
    tree = Tree([wrong[22], text[22], wrong[23], text[23], text[23], text[24]], [0, 0, 2, 1, 2, 5], [1] * 6)
    (output,) = run(SchedulerOutput.of(entries=[SchedulerEntry(3, 1, 6, next_tree_size=11, tree=tree)]))
    assert output.tokens == text[22:26]
    check(output, text[:26])
    check(run(SchedulerOutput.of(entries=[SchedulerEntry(3, 1, next_tree_size=11)]))[0], text)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "flags", "message"),
    [
        ("eagle1", {"hidden_size": 32}, {}, "", "hidden_size is 32, but the target's is 64"),
        ("authors", {"hidden_size": 32}, {}, "", "hidden_size is 32, but the target's is 64"),
        ("authors", {"vocab_size": 300}, {}, "", "vocab_size is 300, but the target's is 259"),
        ("narrow", {"target_hidden_size": 96}, {}, "", "target_hidden_size is 96, but the target's is 64"),
        ("narrow", {}, {"fc.weight": torch.zeros(40, 288)}, "", r"fc.weight is \[40, 288\], but must be \[40, 192\]"),
        ("authors", {"draft_vocab_size": 999}, {}, "", "draft_vocab_size is 999, but the target has 259"),
        ("authors", {IDS: [2, 16, 29]}, {}, "", r"\[2, 16, 29\].* target's 8"),
        ("authors", {IDS: [1, 2, 3], "eagle_config": {IDS: [1, 2, 3]}}, {}, "", "one more"),
        ("authors", {"num_hidden_layers": 2}, {}, "", "num_hidden_layers is 2"),
        ("authors", {"attn_logit_softcapping": 30.0}, {}, "", "attn_logit_softcapping"),
        ("authors", {}, {"lm_head.weight": None}, "", "lacks the tensor lm_head.weight"),
        ("eagle1", {}, {"layers.0.mlp.up_proj.weight": None}, "", "lacks the tensor layers.0.mlp.up_proj"),
        ("authors", {}, {"d2t": None}, "", "lacks the tensor d2t"),
        ("authors", {}, {"d2t": torch.arange(100) * 2}, "", "d2t, which holds offsets"),
        ("authors", {}, {"midlayer.surprise.weight": torch.zeros(1)}, "", "midlayer.surprise.weight"),
        ("authors", {}, {"norm.weight": print}, "", "plain tensors"),
        ("authors", {}, {}, "--speculative-algorithm STANDALONE", "STANDALONE, but .* EAGLE3"),
        ("eagle1", {}, {}, "--speculative-token-map {folder}/config.json", "--speculative-token-map"),
        ("eagle1", {}, {}, "--speculative-token-map {folder}/ids.json", "distinct target ids from 0 to 258"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, name, config, tensors, flags, message):
    tree, written, _ = DIALECTS[name].write(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | config
    tensors = {key: value for key, value in (written | tensors).items() if value is not None}
    save_head(tmp_path, config, tensors, DIALECTS[name].pickled)
    (tmp_path / "ids.json").write_text("[1, 259]")
    with pytest.raises(ConfigError, match=message):
        load_runner(make_config(target[1], f"{tree} {flags.format(folder=tmp_path)}"), NativeKernels(1))


def test_default_layers_that_collide_are_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match=f"{IDS} defaults to"):
        load_runner(make_config(tiny, DIALECTS["authors"].write(tmp_path)[0]), NativeKernels(1))


@pytest.mark.parametrize("name", ["eagle1", "narrow"])
def test_dummy_heads_need_only_a_config(target, tmp_path, name):
    flags = (
        DIALECTS[name].write(tmp_path)[0]
        + " --load-format dummy"
        + " --speculative-algorithm EAGLE" * (name == "eagle1")
    )
    loaded = load_runner(make_config(target[1], flags), NativeKernels(1))
    scheduler_output = SchedulerOutput.of(
        [NewRequest(0, [1, 2], 0, Sampling(9))], [PageGrant(0, 0, [1])], [SchedulerEntry(0, 2, next_tree_size=11)]
    )
    assert len(loaded.runner.launch(dataclasses.replace(scheduler_output, depth=4)).wait()[0].tree.tokens) == 11
    assert loaded.draft.algorithm == ("EAGLE" if name == "eagle1" else "EAGLE3")
