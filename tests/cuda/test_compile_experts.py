import json
import os
import subprocess
import sys

import pytest

from tests.cuda.test_compile import SHARED_MEMORY
from tests.cuda.test_large_models import COMMIT_KERNELS, DELTA_KERNELS, EXPERT_KERNELS


@pytest.mark.parametrize(
    ("capability", "subject", "fp8_products"),
    [
        (90, "DeepSeek-V3:8", True),
        (90, "Qwen3-235B-A22B:1", False),
        (90, "Qwen3-235B-A22B-FP8:1", True),
        (90, "gpt-oss-120b:1", False),
        (90, "Qwen3-Next-80B-A3B:8", False),
        (80, "gptq-ordered+plain", False),
    ],
)
def test_each_launch_compiles_at_start_up_and_fits_without_spills(capability, subject, fp8_products):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.compile_experts", str(capability), subject]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {kernel["name"] for kernel in kernels} >= set(EXPERT_KERNELS)
    if "Next" in subject:
        assert {kernel["name"] for kernel in kernels} >= {*DELTA_KERNELS, *COMMIT_KERNELS}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
        assert kernel["stack"] == kernel["local"] == 0, kernel
        assert not kernel["late"], kernel
        if kernel["name"] == "_multiply_experts":
            assert kernel["fp8_products"] == fp8_products, kernel
            assert kernel["in_flight"], kernel  # its loads are asynchronous
