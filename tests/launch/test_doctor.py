"""What `pdspec doctor` says of a machine with faults. test_tools.py runs it on this one."""

import os
from argparse import Namespace

import pytest
import torch

from pdspec.core.errors import ConfigError, PdspecError, TransferError
from pdspec.engine.device import check_gpus
from pdspec.kernels.native import NativeKernels
from pdspec.launch import doctor
from pdspec.transfer.measure import Measurement
from tests.support.cluster import make_config
from tests.support.processes import HAS_NIXL


@pytest.fixture
def fixes(monkeypatch):
    """Runs it, with sound links unless others are given, and gives what it says to fix."""

    def fixes(measure=lambda *_: Measurement(5e9, "a link", "")):
        monkeypatch.setattr(doctor, "measure_link", measure)
        monkeypatch.setattr(doctor, "rdma_ports", dict)
        with pytest.raises(PdspecError) as error:
            doctor.run(Namespace(log_level="warning"), [])
        return str(error.value)

    return fixes


def test_a_broken_kernel_is_named(fixes, monkeypatch, capsys):
    monkeypatch.setattr(NativeKernels, "sample", lambda self, logits, sampling_params: logits.argmax(1))
    assert "- Kernels: workers will take a slower path" in fixes()
    assert "sample failed the launch check" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cuda", "driver", "old"), [("13.0", "570.86", 1), ("13.0", "580.6", 0), ("12.8", "570.86", 0)]
)
def test_cuda_13_needs_driver_580(fixes, tmp_path, monkeypatch, capsys, cuda, driver, old):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}; echo {driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(doctor, "visible_gpus", lambda: 2)
    monkeypatch.setattr(doctor, "_kernels", lambda device: [])
    problem = "CUDA 13 needs driver 580 or later, and this is 570.86"
    assert fixes().count(problem) == old
    assert f"{driver}; CUDA {cuda[:2]} needs driver" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=problem if old else "--device cpu needs none"):
        check_gpus(make_config("m", "--device cuda"))


@pytest.mark.skipif(not HAS_NIXL, reason="needs NIXL")
def test_a_slow_link_matters_only_where_workers_would_use_it_and_a_dead_one_anywhere(fixes, monkeypatch):
    def measure(backend, *_):
        if backend == "zmq":
            raise TransferError("no response")
        return Measurement(3e8, "a link", "it is slow")

    monkeypatch.setattr(doctor, "_kernels", lambda device: [])
    assert fixes(measure).splitlines()[1:] == ["- UCX, one machine: it is slow", "- ZeroMQ: check that loopback is up"]
