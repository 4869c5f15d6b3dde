"""`--kv-cache-dtype fp8_e4m3`."""

import pytest
import torch
from transformers import DynamicCache

from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.load import load_runner
from tests.support.checkpoints import random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, make_config, split
from tests.support.formats import FP8, change_tensors
from tests.support.networks import logits_in_chunks

FLAG = "--kv-cache-dtype fp8_e4m3"
TOKENS = random_prompt(100)
ATTENTION = "model.layers.1.self_attn"


class RoundingCache(DynamicCache):
    """Holds each value divided by its layer's scale, in FP8."""

    def __init__(self, scales):
        super().__init__()
        self._scales = scales

    def update(self, keys, values, layer, *args, **kwargs):
        pairs = zip((keys, values), self._scales[layer], strict=True)
        rounded = [(x / scale).clamp(-448, 448).to(FP8).float() * scale for x, scale in pairs]
        return super().update(*rounded, layer, *args, **kwargs)


def launch(folder, flags=FLAG, kernels=None):
    return load_runner(make_config(folder, f"{PLAIN} {flags}"), kernels or NativeKernels(1), check=False)


@pytest.mark.parametrize(
    ("tensors", "scales"),
    [
        ({}, (1, 1)),
        ({"k_scale": 0.003, "v_scale": 150.0}, (0.003, 150)),  # keys saturate, and values lose their low bits
        ({"k_proj.k_scale": 0.003, "v_proj.v_scale": 150.0}, (0.003, 150)),
        ({"k_proj.output_scale": 0.003, "v_proj.output_scale": 150.0}, (0.003, 150)),
        ({"kv_scale": 0.003}, (0.003, 0.003)),
    ],
)
def test_logits_are_those_of_a_cache_that_rounds_with_the_checkpoints_scales(tmp_path, tensors, scales):
    oracle = random_model()
    save(tmp_path, oracle, torch.float32)
    change_tensors(tmp_path, {f"{ATTENTION}.{name}": torch.tensor(scale) for name, scale in tensors.items()})

    def typical_error(logits, cache):
        """The median, since a value beside a tie may round either way."""
        return (logits - oracle(torch.tensor([TOKENS]), cache=cache).logits[0]).abs().median()

    for kernels in (NativeKernels(1), ReferenceKernels()):
        logits = logits_in_chunks(launch(tmp_path, kernels=kernels).target, TOKENS, FP8)
        assert typical_error(logits, RoundingCache([(1, 1), scales])) < 1e-4
        assert typical_error(logits, None) > 1e-2
    assert typical_error(logits_in_chunks(launch(tmp_path, "").target, TOKENS), None) < 1e-5


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 1.0, "v_scale": 0.0}, "v_scale is 0.0, but must be positive and finite"),
        ({"k_scale": torch.nan, "v_scale": 1.0}, "k_scale is nan"),
        ({"k_scale": [1.0, 2.0], "v_scale": 1.0}, r"k_scale is \[2\].*use --kv-cache-dtype auto"),
        ({"k_scale": 1.0}, r"v_scale\. Check that the files"),
    ],
)
def test_a_bad_scale_is_refused_only_where_it_would_be_used(tmp_path, scales, message):
    save(tmp_path, random_model())
    change_tensors(tmp_path, {f"{ATTENTION}.{name}": torch.tensor(scale) for name, scale in scales.items()})
    with pytest.raises(ConfigError, match=f"{ATTENTION}.{message}"):
        launch(tmp_path)
    assert launch(tmp_path, "").dtype == "bfloat16"


def test_pages_and_transfers_halve(tiny):
    moved = []
    for flags in ("", FLAG):
        with split(tiny, f"{PLAIN} {flags}") as cluster:
            cluster.ok("/generate", generate_body(random_prompt(64), 2))
            moved.append(cluster.total("handoff_bytes"))
    assert moved[0] == 2 * moved[1] > 0
    assert launch(tiny, "").pool.nbytes == 2 * launch(tiny).pool.nbytes


def test_bf16_kv_needs_a_bf16_model(tiny):
    assert launch(tiny, "--kv-cache-dtype bf16").dtype == "bfloat16"
    with pytest.raises(ConfigError, match="--kv-cache-dtype is bfloat16, but the model runs in float32"):
        launch(tiny, "--kv-cache-dtype bf16 --dtype float32")
