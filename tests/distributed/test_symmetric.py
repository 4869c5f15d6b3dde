"""The symmetric-memory all-reduce and its check, on two real ranks.

gloo stands in for NCCL, and for the two CUDA kernels behind PyTorch's own operator schemas.
"""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import distributed

from pdspec.core.layout import Rank
from pdspec.distributed import symmetric
from pdspec.distributed.group import Group

CPU = torch.device("cpu")
FAULTS = ["none", "one shot", "two shot", "graph", "capture", "allocation", "no switch"]
TENSORS = {
    "small": (torch.bfloat16, (3, 64), "one shot"),
    "float": (torch.float32, (3, 64), "one shot"),
    "medium": (torch.bfloat16, (64, 4096), "two shot"),
    "large": (torch.bfloat16, (1025, 4096), None),
    "half": (torch.float16, (3, 64), None),
    "odd": (torch.bfloat16, (3, 5), None),
}


class Device:
    """One rank's stand-ins. Only rank 1 is ever at fault."""

    def __init__(self):
        self.fault = None
        self.kernel = None
        self.library = torch.library.Library("symm_mem", "IMPL")
        self.library.impl("one_shot_all_reduce_copy_out", self.one_shot, "CPU")
        self.library.impl("two_shot_all_reduce_out", self.two_shot, "CPU")

    def one_shot(self, buffer, local, op, group_name, out):
        return self.reduce("one shot", buffer.copy_(local), out)

    def two_shot(self, buffer, op, group_name, out):
        return self.reduce("two shot", buffer, out)

    def reduce(self, kernel, buffer, out):
        self.kernel = kernel
        distributed.all_reduce(buffer)
        buffer[-1] += self.fault == kernel
        return out.copy_(buffer)

    def allocate(self, device):
        if self.fault == "allocation":
            raise RuntimeError("CUDA driver error")
        return torch.empty(symmetric.MAX_BYTES // 2, dtype=torch.bfloat16)

    def rendezvous(self, buffer, group_name):
        return mock.Mock(multicast_ptr=0 if self.fault == "no switch" else 4096)

    def capture(self, function):
        if self.fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")

        def replay():
            function()
            if self.fault == "graph":
                function.args[0].zero_()

        return replay


def run_rank(number, meeting_file):
    plain = Group.join(Rank(number, 2), CPU, meeting_file)
    results = {"real": plain.with_symmetric_memory(CPU).custom_all_reduce is None}
    device = Device()
    mock.patch.multiple(symmetric, _allocate=device.allocate, _capture=device.capture).start()
    mock.patch("torch.distributed._symmetric_memory.rendezvous", device.rendezvous).start()
    for fault in FAULTS:
        device.fault = fault if number else None
        with mock.patch("pdspec.distributed.group.log") as log:
            group = plain.with_symmetric_memory(CPU)
        sums = {}
        for name, (dtype, shape, _) in TENSORS.items():
            device.kernel = None
            x = torch.full(shape, number + 1, dtype=dtype)
            group.all_reduce(x)
            sums[name] = [x.unique().tolist(), device.kernel]
        warnings = [str(call.args[1]) for call in log.warning.call_args_list]
        results[fault] = {"sums": sums, "fallbacks": group.fallbacks, "warnings": warnings}
    print(json.dumps(results))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    meeting_file = tmp_path_factory.mktemp("ranks") / "meeting"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, "-P", __file__, str(number), meeting_file], stdout=subprocess.PIPE, env=env)
        for number in range(2)
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=180)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second
    return first


def test_a_proven_all_reduce_takes_the_tensors_that_it_has_kernels_for(results):
    sums = {name: [[3], kernel] for name, (_, _, kernel) in TENSORS.items()}
    assert results["none"] == {"sums": sums, "fallbacks": [], "warnings": []}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("one shot", "on rank 1, run eagerly, the sum of 16 bytes"),
        ("two shot", "on rank 1, run eagerly, the sum of 262160 bytes"),
        ("graph", "on rank 1, run from a graph"),
        ("capture", "on rank 1, operation not permitted"),
    ],
)
def test_a_fault_on_one_rank_makes_all_fall_back_with_a_warning(results, fault, named):
    assert results[fault]["sums"] == {name: [[3], None] for name in TENSORS}
    assert results[fault]["fallbacks"] == ["all_reduce"]
    assert named in results[fault]["warnings"][0]


@pytest.mark.parametrize("fault", ["allocation", "no switch"])
def test_hardware_without_it_is_no_fault(results, fault):
    assert results[fault] == {"sums": {name: [[3], None] for name in TENSORS}, "fallbacks": [], "warnings": []}
    assert results["real"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
