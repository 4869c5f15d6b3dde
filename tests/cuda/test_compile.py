import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # for a program. sm_86 and sm_89, which allow least, use sm_80's tiles
KERNELS = {
    *("_rms_norm", "_gate", "_rope_and_store", "_share_out", "_attend", "_join", "_floor", "_offer", "_pick"),
    *("_top", "_build", "_accept", "_copy_slots", "_adjust", "_gather_logprobs"),
    *("lay_out", "lay_out_nodes", "commit", "lay_out_draft_extend", "last_pages"),
    *("root_beam", "children", "follow", "store_trees"),
}


@pytest.mark.parametrize("capability", [80, 90])
def test_each_launch_of_llama_8b_compiles_at_start_up_and_fits_without_spills(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.compile_for", str(capability)]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {kernel["name"] for kernel in kernels} >= KERNELS
    assert {kernel["name"] for kernel in kernels if kernel["model"] == "gemma"} >= {"_attend", "_gate"}
    quantized = {kernel["name"] for kernel in kernels if kernel["model"] == "quantized"}
    assert quantized >= {"_attend", "_multiply", "_add_splits"}
    assert any(kernel["fp8_products"] for kernel in kernels) == (capability >= 89)
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
        assert kernel["stack"] == kernel["local"] == 0, kernel
        assert not kernel["late"], kernel
        if kernel["name"] == "_attend" and kernel["model"] == "llama":  # small edits can silently lose these
            assert kernel["vectorised"], kernel
            assert len(kernel["in_flight"]) >= 2, kernel  # the plain loop and the masked one
            assert min(kernel["in_flight"]) > 0, kernel
