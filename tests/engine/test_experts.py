"""What a worker does about experts, beyond computing them: its metric, its budget's costs, and its latent pages."""

import pytest
import torch

from pdspec.engine import costs
from pdspec.spec.cost_shapes import BatchShape
from tests.conformance import cases
from tests.support import formats
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, split


def test_each_layers_imbalance_is_exported(tmp_path):
    """Layer 0 is dense, and the last layer's router is made to send every token to one expert, among others."""
    model = random_model("deepseek_v3", **cases.SIZES | cases.KIMI | {"num_hidden_layers": 3})
    folder = save(tmp_path, model, torch.float32)
    formats.change_tensors(folder, {"model.layers.2.mlp.gate.e_score_correction_bias": 9 * torch.eye(12)[5]})
    prompt = random_prompt(90)
    routed = []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda module, inputs, output: routed.append(output[2]))
    model(torch.tensor([prompt]))
    counts = routed[0].flatten().bincount(minlength=12)

    with colocated(folder) as server:  # whose check and timed steps have been routed by now
        assert not server.metric("expert_imbalance")
        server.ids(prompt, 1)
        wait_until(lambda: server.metric("expert_imbalance", layer="1"))
        assert server.metric("expert_imbalance", layer="1") == pytest.approx(counts.max() / counts.float().mean())
        assert server.metric("expert_imbalance", layer="2") == pytest.approx(12 / 3)
        assert not server.metric("expert_imbalance", layer="0")


def test_timed_steps_wake_more_experts_as_they_grow(tmp_path, monkeypatch):
    options = cases.SIZES | cases.UNIFORM_MOE | {"num_local_experts": 64, "num_experts_per_tok": 2}
    folder = save(tmp_path / "model", random_model("mixtral", **options), torch.float32)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    woken = {}
    once = costs._Timer.once

    def counting(timer, shape, *args, **kwargs):
        loads = timer._runner.expert_loads._routers[0].loads
        before = loads.clone()
        seconds = once(timer, shape, *args, **kwargs)
        woken[repr(shape)] = int((loads > before).sum())
        return seconds

    monkeypatch.setattr(costs._Timer, "once", counting)
    with colocated(folder):
        pass
    assert woken[repr(BatchShape([1], []))] == 2
    assert woken[repr(BatchShape([1] * 4, []))] >= 5
    assert woken[repr(BatchShape([12], []))] >= 12


@pytest.mark.parametrize(("kv_cache_dtype", "value_bytes"), [("auto", 4), ("fp8_e4m3", 1)])
def test_only_latent_vectors_and_rope_keys_cross(tmp_path_factory, kv_cache_dtype, value_bytes):
    written = cases.write("deepseek-v3", tmp_path_factory.getbasetemp())
    with split(written.target, f"{PLAIN} --kv-cache-dtype {kv_cache_dtype}") as cluster:
        cluster.ids(random_prompt(64), 2)
        assert cluster.total("handoff_bytes") == 64 * 2 * (38 + 10) * value_bytes
