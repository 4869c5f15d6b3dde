"""What the flags mean on a machine with GPUs. A script stands in for nvidia-smi."""

import os

import pytest

from pdspec.core.errors import ConfigError
from pdspec.launch import machine
from pdspec.launch.cli import main
from pdspec.launch.up import share_machine
from pdspec.transfer.select import ucx_settings
from tests.support.cluster import make_config


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2,0", 2), ("", 0), ("-1", 0)])
def test_gpus_are_counted_without_torch(tmp_path, monkeypatch, visible, count):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU 0: A\\n  MIG 1g\\nGPU 1: B\\nGPU 2: C\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(machine.importlib.metadata, "version", lambda name: "2.13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.visible_gpus.__wrapped__() == count


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--max-running-requests 10", (1, 2, 4, 8, 10)),
        ("--cuda-graph-max-bs 3", (1, 2, 3)),
        ("--cuda-graph-bs 7 1 300", (1, 7, 300)),
        ("--cuda-graph-bs 7 1 300 --cuda-graph-max-bs 8", (1, 7)),
        ("--disable-cuda-graph", ()),
    ],
)
def test_graph_sizes(flags, sizes):
    assert make_config("m", f"--device cuda {flags}").device.graph_sizes == sizes


def test_a_gpu_has_its_own_defaults():
    gpu, cpu = make_config("m", "--device cuda"), make_config("m")
    assert (gpu.device.overlap, gpu.memory.fraction, gpu.scheduler.chunk_rows) == (True, 0.85, 2048)
    assert (cpu.device.overlap, cpu.memory.fraction, cpu.scheduler.chunk_rows) == (False, 0.25, 512)
    assert not make_config("m", "--device cuda --disable-overlap-schedule").device.overlap


def test_up_gives_each_worker_its_own_gpus_or_shares_them():
    def shares(flags, workers, gpus):
        config = make_config("m", f"--device cuda {flags}")
        return [tuple(float(f.split("=")[1]) for f in own) for own in share_machine(config, workers, gpus, False)]

    assert shares("--tp 2 --base-gpu-id 1", 2, 8) == [(1, 0.85), (3, 0.85)]
    assert shares("", 3, 2) == [(0, 0.425), (1, 0.85), (0, 0.425)]
    with pytest.raises(ConfigError, match="1 GPUs are visible"):
        shares("--tp 2", 2, 1)


def test_rdma_devices_follow_a_workers_gpus_and_shut_out_tcp():
    flags = '--device cuda --tp 2 --base-gpu-id 1 --disaggregation-ib-device {"0":"a","1":"b,c","2":"c"}'
    assert ucx_settings(make_config("m", flags).transfer, gpu=True) == {
        "UCX_TLS": "ib,sm,self,cuda_copy,cuda_ipc",
        "UCX_NET_DEVICES": "b:1,c:1",
        "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
        "UCX_CUDA_IPC_CACHE": "n",
        "UCX_KEEPALIVE_INTERVAL": "2s",
    }


def test_a_missing_gpu_is_named(tiny, capsys):
    assert main(f"check-draft --model {tiny} --speculative-draft-model {tiny} --device cuda".split()) == 2
    assert "sees no GPU" in capsys.readouterr().err
