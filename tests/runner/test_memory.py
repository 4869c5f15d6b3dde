"""The largest steps, and the pool that they leave room for. A GPU's memory is played by a few numbers."""

import pytest
import torch

from pdspec.cache.pool import count_pages
from pdspec.core.config import MemoryConfig
from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.runner.assembly import Networks
from pdspec.runner.check.largest import explained, run_largest_steps, working_bytes
from pdspec.runner.load import load_runner
from pdspec.runner.runner import Runner
from tests.support.cluster import fixed_tree, make_config

GB = 1 << 30
GPU = torch.device("cuda", 0)


def load(model, flags):
    return load_runner(make_config(model, f"--max-running-requests 6 {flags}"), NativeKernels(1), check=False)


@pytest.mark.parametrize(
    ("flags", "num_tokens"),
    [
        ("--chunked-prefill-size 100", 100 + 5 * 8),
        ("--chunked-prefill-size 100 --context-length 40", 100 + 3 * 8),
        ("--chunked-prefill-size -1 --context-length 40", 6 * 40),
        ("--chunked-prefill-size -1 --max-total-tokens 64", 64 + 5 * 8),
    ],
)
def test_the_largest_steps_fill_the_batch_reach_the_last_position_and_need_no_pages(
    tiny, tiny_draft, flags, num_tokens
):
    loaded = load(tiny, f"{fixed_tree(tiny_draft)} {flags}")
    seen = []
    loaded.step.observer = lambda batch, outputs: seen.append((len(batch.tokens), int(batch.prefixes.max())))
    run_largest_steps(loaded.runner, loaded.sizes)
    assert seen == [(6 * 8, loaded.context_length - 1), (num_tokens, loaded.context_length - 1)]
    assert loaded.pool[0].any() and not loaded.pool[1:].any()


@pytest.mark.parametrize(("flags", "expected"), [("", 1 + 5), ("--device cuda", 1 + 5 + 2)])
def test_graphs_are_left_room_beside_the_peak_of_eager_steps(tiny, monkeypatch, flags, expected):
    loaded = load(tiny, flags)
    reserved = iter([16, 17])  # the weights, and then the requests' tables
    peaks = [17]
    launch = Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *args: peaks.append([19, 22][len(peaks) - 1]) or launch(*args))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: next(reserved))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: peaks[-1])
    assert working_bytes(Networks(loaded.sizes, ()), loaded.kernels) == expected


def test_running_out_of_memory_names_the_flags(tiny):
    sizes = load(tiny, "--chunked-prefill-size 100").sizes
    problem = r"100 prompt tokens, and 6 requests of 12 .* Lower --chunked-prefill-size"
    with pytest.raises(ConfigError, match=problem), explained(sizes, GPU, "at once"):
        raise torch.OutOfMemoryError


@pytest.fixture
def pool_gb(monkeypatch):
    """On a GPU of 80 GB with 16 GB of weights."""

    def pool_gb(free, working, **memory):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GB, 80 * GB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * GB)
        return count_pages(MemoryConfig(**{"fraction": 0.75} | memory), GB // 2, 16, GPU, working * GB) / 2

    return pool_gb


def test_the_fraction_sizes_the_pool_where_there_is_room(pool_gb, caplog):
    assert pool_gb(free=63, working=3) == 44
    assert pool_gb(free=63, working=3, max_tokens=120 * 16) == 60
    assert not caplog.text


@pytest.mark.parametrize(("free", "working", "expected"), [(63, 30, 32.5), (20, 3, 16.5), (20, 0, 19)])
def test_free_memory_limits_the_pool_with_a_warning(pool_gb, caplog, free, working, expected):
    assert pool_gb(free, working) == expected
    assert "Free memory limits the KV pool" in caplog.text


@pytest.mark.parametrize(
    ("free", "memory", "problem"),
    [
        (3, {}, "no room for KV.*--chunked-prefill-size"),
        (63, {"fraction": 0.2}, "--mem-fraction-static 0.2 leaves no room"),
        (63, {"max_tokens": 121 * 16}, "--max-total-tokens 1936 needs 65.0 GB.* the largest steps need 3.2 GB"),
    ],
)
def test_a_pool_that_leaves_no_room_for_the_largest_steps_is_refused(pool_gb, free, memory, problem):
    with pytest.raises(ConfigError, match=problem):
        pool_gb(free, 3, **memory)
