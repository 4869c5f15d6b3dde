"""The launch check on Triton's kernels in 16 bits, where rounding must not pass for a fault."""

import dataclasses

from tests.cuda.compare import quiet_interpreter
from tests.support.offline import make_requests, small_config, start, steps_of

pytestmark = quiet_interpreter


def test_sound_kernels_and_graphs_pass(models, triton_kernels):
    config = dataclasses.replace(small_config(models, "EAGLE3", graph_sizes=(1, 4)), dtype="bfloat16")
    assert not start(config, triton_kernels, check=True)[1].fallbacks


def test_a_worker_serves_on_pytorchs_attention_when_tritons_is_wrong(models, triton_kernels):
    config = small_config(models)
    requests = make_requests(1, tokens=3)
    expected = steps_of(start(config, triton_kernels)[0], requests)
    triton_kernels.attention = lambda q, *_: q
    engine, loaded = start(config, triton_kernels, check=True)
    assert loaded.fallbacks == ("attention",)
    assert steps_of(engine, requests) == expected
