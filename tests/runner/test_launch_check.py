"""Kernels and recordings are broken on purpose. The launch check must name them, and leave the responses right."""

import dataclasses
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.core.layout import Rank
from pdspec.core.step import Phase
from pdspec.distributed.group import Group
from pdspec.kernels.eager_attention import eager_attention
from pdspec.kernels.interface import Kernels
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.native.replay import Replayed
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.base import MatrixShape
from pdspec.runner import graphs
from pdspec.runner.check import Sizes, check_kernels, fallback
from pdspec.runner.check.kernels import CASES
from pdspec.runner.load import load_runner
from tests.support import checkpoints, heads, tape
from tests.support.offline import longest_step, make_requests, small_config, start, steps_of, with_device


def stores_in_the_first_page(right, states):
    indexing = right(states)
    indexing.last_pages = lambda own: states.page_table[own, 0]
    return indexing


# Each is the kind of slip that a kernel might make: `right` is the sound one.
FAULTS = {
    "embed": lambda right, table, tokens: right(table, tokens.clamp(max=127)),
    "linear": lambda right, x, matrix: right(x, matrix) * (1.02 if matrix.gate else 1),
    "rms_norm": lambda right, x, weight, eps, add=None: right(x, weight, 0.0, add),
    "join": lambda right, *parts: right(*reversed(parts)),
    "add": lambda right, x, update: right(x.clone(), update),
    "scale": lambda right, x, factor: right(x.clone(), factor),
    "rope_and_store": lambda right, qkv, batch, *rest: right(qkv, batch._replace(slots=batch.slots ^ 1), *rest),
    "attention": lambda right, q, batch, *rest: right(q, batch._replace(masks=batch.masks | batch.masks >> 1), *rest),
    "copy_slots": lambda right, kv, source, destination: right(kv, source.flip(1), destination.flip(1)),
    "adjust": lambda right, logits, processors: right(logits, processors._replace(nodes=processors.nodes * 0)),
    "gather_logprobs": lambda right, logits, tokens, wanted: right(logits, tokens * 0, wanted),
    "sample": lambda right, logits, sampling_params: right(
        logits, sampling_params._replace(seeds=sampling_params.seeds & 0xFFFFFFFF)
    ),
    "topk": lambda right, logits, sampling_params, count, ids=None: right(logits, sampling_params, count),
    "top": lambda right, scores, count: right(-scores, count),
    "build_trees": lambda right, candidates, *sizes: right(candidates._replace(tokens=candidates.tokens + 1), *sizes),
    "accept": lambda right, trees, num_draft_tokens, samples: right(trees, num_draft_tokens + 1, samples),
    "indexing": stores_in_the_first_page,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """With an EAGLE-3 head, so that a step uses every kernel."""
    folder = tmp_path_factory.mktemp("models")
    head = heads.LAYER | {"draft_vocab_size": 200, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    tensors = heads.random_tensors(heads.LAYER, "midlayer", True, draft_vocab=200)
    models = {
        "target": checkpoints.save(folder / "target", checkpoints.random_model(max_position_embeddings=64)),
        "EAGLE3": heads.save_head(folder / "head", head, tensors),
    }
    return small_config(models, "EAGLE3")


def responses(engine):
    """Greedy, sampled and penalised, step by step."""
    *requests, last = make_requests(4, tokens=8)
    sampling = dataclasses.replace(last.sampling, repetition_penalty=3.0, logprobs=1)
    return steps_of(engine, [*requests, dataclasses.replace(last, sampling=sampling)])


@pytest.fixture(scope="module")
def expected(config):
    steps = responses(start(config, NativeKernels(1))[0])
    assert longest_step(steps) > 1
    return steps


def break_kernel(monkeypatch, owner, kernel, fault=None):
    """`owner` is one set of kernels, or a class of them."""
    right = getattr(owner, kernel)
    fault = fault or FAULTS[kernel]
    if inspect.isclass(owner):
        monkeypatch.setattr(owner, kernel, lambda self, *args, **more: fault(right.__get__(self), *args, **more))
    else:
        monkeypatch.setattr(owner, kernel, lambda *args, **more: fault(right, *args, **more))


def failed(config, kernels, thorough=False):
    return [each.kernel for each in check_kernels(Sizes.read(config, kernels), kernels, thorough) if not each.passed]


def test_every_operation_has_cases(config):
    operations = {name for name in vars(Kernels) if not name.startswith("_")}
    kernels = NativeKernels(1)
    checked = {result.kernel for result in check_kernels(Sizes.read(in_four_bits(config), kernels), kernels)}
    not_compared = {"activation_dtype", "activation_format", "pack", "pack_latent", "pack_experts", "record"}
    for_other_models = {"store_latent", "latent_attention", "route", "experts"}
    for_other_models |= {"sigmoid_gate", "delta_net", "commit_states"}
    assert checked == set(CASES) - for_other_models == {*FAULTS, "quantize"}
    assert set(CASES) == operations - not_compared


def in_four_bits(config):
    return dataclasses.replace(config, model=dataclasses.replace(config.model, quantization="int4"))


def test_a_search_for_scales_that_is_slightly_off_is_named_and_replaced(config, monkeypatch):
    config = in_four_bits(config)
    expected = responses(start(config, NativeKernels(1))[0])
    break_kernel(monkeypatch, NativeKernels, "quantize", lambda right, weight, form: right(weight * 1.01, form))
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == ("quantize",)
    assert responses(engine) == expected


@pytest.mark.parametrize("instruction_set", _kernels.Cpu.instruction_sets())
def test_sound_kernels_pass_and_leave_the_pool_clean(config, expected, caplog, instruction_set):
    kernels = NativeKernels(2, instruction_set)
    assert not failed(config, kernels, thorough=True)
    engine, loaded = start(config, kernels, check=True)
    assert loaded.kernels is kernels and not loaded.fallbacks
    assert not loaded.pool[1:].any()
    assert responses(engine) == expected
    assert "misses the fast path" not in caplog.text


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_broken_kernel_is_named_and_replaced(config, expected, monkeypatch, caplog, kernel):
    break_kernel(monkeypatch, NativeKernels, kernel)
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == (kernel,)
    assert engine.stats.kernel_fallbacks == (kernel,)
    assert f"failed the launch check: {kernel} (" in caplog.text
    assert responses(engine) == expected


def test_a_product_is_tried_with_the_models_own_activation(config, monkeypatch):
    monkeypatch.setattr(Sizes, "matrices", lambda _: [MatrixShape(40, 24, gate="gelu_tanh")])
    kernels = NativeKernels(1)
    assert not failed(config, kernels)
    break_kernel(monkeypatch, kernels, "pack", lambda right, weight, bias, gate: right(weight, bias, gate and "silu"))
    assert failed(config, kernels) == ["linear"]


@pytest.mark.parametrize("column", range(4), ids=["temperature", "top-k", "top-p", "min-p"])
def test_a_sampler_that_ignores_one_setting_fails(config, monkeypatch, column):
    def ignoring(right, logits, sampling_params):
        settings = sampling_params.settings.clone()
        settings[:, column] = [1, 0, 1, 0][column]
        return right(logits, sampling_params._replace(settings=settings))

    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, "sample", ignoring)
    assert failed(config, kernels) == ["sample"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda right, *args: right(*args).index_fill_(0, torch.tensor([0]), torch.nan),
        lambda right, q, batch, kv, layer, window, scale, sinks: right(q, batch, kv, 0, window),
        lambda right, q, batch, kv, layer, window, scale, sinks: right(q, batch, kv, layer, 1024),
        lambda right, *args: 1 / 0,
    ],
    ids=["NaN", "wrong layer", "loses keys past 1,024", "raises"],
)
def test_other_faults_of_attention(config, monkeypatch, fault):
    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, "attention", fault)
    sizes = dataclasses.replace(Sizes.read(config, kernels), context_length=2048)
    assert [each.kernel for each in check_kernels(sizes, kernels) if not each.passed] == ["attention"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda right, q, batch, kv, layer, window, scale, sinks: right(q, batch, kv, layer, window),
        lambda right, q, batch, kv, layer, *rest: right(q, batch, kv, layer, *rest) + 0 * right(q, batch, kv, layer),
    ],
    ids=["ignores the scale", "gives freed pages a weight of zero"],
)
def test_attention_is_tried_with_the_models_own_scale_and_window(config, monkeypatch, fault):
    kernels = NativeKernels(1)
    target = Sizes.read(config, kernels).target
    windowed = dataclasses.replace(target, attention_scale=0.02, windows=(9,) * target.layers)
    monkeypatch.setattr(Sizes, "networks", [windowed])
    assert not failed(config, kernels)
    break_kernel(monkeypatch, kernels, "attention", fault)
    assert failed(config, kernels) == ["attention"]


@pytest.mark.skipif(len(_kernels.Cpu.instruction_sets()) < 2, reason="this processor runs one instruction set")
def test_the_next_instruction_set_is_preferred_to_pytorch(config, expected, monkeypatch):
    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, "linear")
    engine, loaded = start(config, kernels, check=True)
    assert loaded.fallbacks == ("linear",)
    assert loaded.kernels.name == f"C++ {_kernels.Cpu.instruction_sets()[1]}"
    assert responses(engine) == expected


def test_with_no_sound_path_the_launch_ends_naming_the_kernel(config, monkeypatch):
    break_kernel(monkeypatch, NativeKernels, "attention")
    monkeypatch.setattr(fallback, "eager_attention", lambda q, *_: q)
    with pytest.raises(PdspecError, match=r"failed the launch check: attention \(.*in their place: attention \("):
        load_runner(config, NativeKernels(1))
    assert not load_runner(config, NativeKernels(1), check=False).fallbacks


def test_a_full_device_is_not_blamed_on_a_kernel(config, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("0 bytes free")

    monkeypatch.setattr(NativeKernels, "join", full)
    with pytest.raises(PdspecError, match="ran out of memory in the check of join"):
        load_runner(config, NativeKernels(1))


def test_too_many_ranks_are_refused_before_any_kernel_is_tried(config):
    with pytest.raises(ConfigError, match="--tp-size 5 leaves a rank with none"):
        load_runner(config, NativeKernels(1, group=Group(Rank(4, 5))))


def test_a_replay_that_drops_an_operation_is_given_up(config, expected, monkeypatch, caplog):
    program = _kernels.Program
    monkeypatch.setattr(_kernels, "Program", lambda ops: program([*ops[:5], *ops[6:]]))
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == ("replay",)
    assert "The native replay failed the launch check: a prompt step" in caplog.text
    monkeypatch.setattr(Replayed, "__call__", lambda *_: pytest.fail("a recording was replayed"))
    assert responses(engine) == expected


@pytest.fixture
def graphed(config, monkeypatch):
    monkeypatch.setattr(graphs, "_PROMPT_TOKENS", (24,))
    return dataclasses.replace(with_device(config, graph_sizes=(1, 4)), role="decode")


def test_sound_graphs_pass_and_each_kind_is_tried(graphed, monkeypatch):
    replayed = set()
    prepare = graphs.Graphs.prepare
    monkeypatch.setattr(graphs.Graphs, "prepare", lambda *args: replayed.add(args[1]) or prepare(*args))
    loaded = load_runner(graphed, ReferenceKernels(), record=tape.record)
    assert not loaded.fallbacks
    assert {shape.phase for shape in replayed} == set(Phase)
    decodes = {(shape.requests, shape.width, shape.options) for shape in replayed if shape.phase is Phase.DECODE}
    assert decodes == {(size, *kind) for size in (1, 4) for kind in [(8, True), (8, False), (1, False)]}
    assert not loaded.pool[1:].any()


def never_runs(function):
    results = function()
    return lambda: results


def runs_twice(function):
    replay = tape.record(function)
    return lambda: (replay(), replay())[1]


def cannot_capture(function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [never_runs, runs_twice, cannot_capture])
def test_broken_graphs_are_given_up(config, graphed, expected, caplog, record):
    engine, loaded = start(
        dataclasses.replace(with_device(graphed, graph_sizes=(1,)), role=config.role),
        ReferenceKernels(),
        record,
        check=True,
    )
    assert loaded.fallbacks == ("graphs",)
    assert "Graphs failed the launch check" in caplog.text
    assert not loaded.runner.graphs.shapes
    assert responses(engine) == expected


def test_pytorchs_attention_takes_graphs_with_it(graphed, monkeypatch):
    kernels = ReferenceKernels()
    break_kernel(monkeypatch, kernels, "attention")
    loaded = load_runner(graphed, kernels, record=lambda _: pytest.fail("a graph was captured"))
    assert loaded.fallbacks == ("attention", "graphs")


@pytest.mark.parametrize("window", [0, 3, 20])
def test_the_attention_that_judges_the_others_is_the_references(config, monkeypatch, window):
    def compared(right, q, batch, kv, layer, *_):
        assert_close(eager_attention(q, batch, kv, layer, window), right(q, batch, kv, layer, window))
        return right(q, batch, kv, layer)

    monkeypatch.setattr("pdspec.kernels.eager_attention._SCORES_AT_ONCE", 4000)  # a few tokens at a time
    kernels = ReferenceKernels()
    break_kernel(monkeypatch, kernels, "attention", compared)
    assert not failed(config, kernels)


RANK = """
import pickle, sys, torch
from pdspec.core.layout import Rank
from pdspec.engine.device import open_kernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.load import load_runner

folder, number = sys.argv[1], int(sys.argv[2])
config = pickle.load(open(f"{folder}/config", "rb"))
kernels = ReferenceKernels(group=open_kernels(config, Rank(number, 2), f"{folder}/meeting").group)
if number:
    kernels.join = lambda *parts: ReferenceKernels().join(*reversed(parts))

def spoil(results):
    return results * 0 if torch.is_tensor(results) else results

def record(function):  # rank 0 reads wrong results back
    return function if number else lambda: spoil(function())

print(*load_runner(config, kernels, record=record).fallbacks)
"""


def test_all_ranks_fall_back_when_one_fails(config, tmp_path):
    (tmp_path / "config").write_bytes(pickle.dumps(with_device(config, tp_size=2, graph_sizes=(1,))))
    commands = [[sys.executable, "-c", RANK, tmp_path, number] for number in "01"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(command, text=True, env=environment, **pipes) for command in commands]
    try:
        (first, first_log), (second, second_log) = (rank.communicate(timeout=200) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second == "join graphs\n"
    assert "join (on another rank)" in first_log
    assert "Graphs failed the launch check: on another rank" in second_log
