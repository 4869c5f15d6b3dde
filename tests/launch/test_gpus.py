"""What the flags mean on a machine with GPUs. A script stands in for nvidia-smi."""

import json
import logging
import os
import re

import pytest

from pdspec.core.errors import ConfigError, PdspecError
from pdspec.launch import dry_run, machine, serve, settings, up
from pdspec.launch.cli import main
from pdspec.launch.flags import serve_parser, up_parser
from pdspec.launch.http import bind
from pdspec.launch.up import share_machine
from pdspec.transfer.select import ucx_settings
from tests.support.client import generate_body
from tests.support.cluster import make_config
from tests.support.processes import Process, free_port

H100 = "NVIDIA H100 80GB HBM3, Disabled, 81559, 81000"
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
}


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    def install(*gpus):
        listing = "".join(f"{index}, GPU-{index}f, {gpu}\n" for index, gpu in enumerate(gpus))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        for module in (settings, up):
            monkeypatch.setattr(module, "visible_gpus", lambda: len(gpus))

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return install


@pytest.fixture
def launch(tiny, tmp_path, monkeypatch, install_gpus, caplog):
    """Runs a command on a Llama's config, up to where it would start workers. Gives their own flags."""
    caplog.set_level(logging.WARNING)  # and not its progress

    def run(size, gpus, command):
        install_gpus(*gpus)
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | SIZES[size] | {"dtype": "bfloat16"}))
        workers = []

        def balance(args, registry, security, sock, supervise, announce, owns_workers):
            supervise.close()
            announce.close()

        def replica(role, start, shares_cores):
            flags = start.args[0]
            own_flags = flags[flags.index("--load-format=dummy") + 1 :]
            workers.append(" ".join(own_flags))
            return real_replica(role, start, shares_cores)

        real_replica = up._Replica
        monkeypatch.setattr(up, "_Replica", replica)
        monkeypatch.setattr(up, "balance", balance)
        monkeypatch.setattr(up, "bind", lambda host, port: sock)
        name, *flags = command.split()
        argv = [*flags, f"--model={tmp_path}", f"--tokenizer-path={tiny}", "--load-format=dummy"]
        args = {"up": up_parser, "serve": serve_parser}[name]().parse_args(argv)
        with bind("127.0.0.1", 0) as sock:
            monkeypatch.setattr(serve, "bind", lambda host, port: sock)
            {"up": up, "serve": serve}[name].run(args, argv)
        return workers

    return run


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
    gpu = make_config("m", "--device cuda")
    cpu = make_config("m")
    assert (gpu.device.overlap, gpu.memory.fraction, gpu.scheduler.chunk_size) == (True, 0.85, 2048)
    assert (cpu.device.overlap, cpu.memory.fraction, cpu.scheduler.chunk_size) == (False, 0.25, 512)
    assert not make_config("m", "--device cuda --disable-overlap-schedule").device.overlap


def test_up_gives_each_worker_its_own_gpus_or_shares_them():
    def shares(flags, workers, gpus):
        config = make_config("m", f"--device cuda {flags}")
        return [tuple(float(f.split("=")[1]) for f in own) for own in share_machine(config, workers, gpus, False)]

    assert shares("--tp 2 --base-gpu-id 1", 2, 8) == [(1, 0.85), (3, 0.85)]
    assert shares("", 3, 2) == [(0, 0.425), (1, 0.85), (0, 0.425)]
    with pytest.raises(ConfigError, match="1 GPUs are visible"):
        shares("--tp 2", 2, 1)


@pytest.mark.parametrize(
    ("gpus", "environment", "free"),
    [
        (["A, Disabled, 9, 1", "A, [N/A], 9, 2"], {}, [1, 2]),
        (["A, Disabled, 9, 1", "A, Disabled, 9, 2"], {"CUDA_VISIBLE_DEVICES": "1,0"}, [2, 1]),
        (["A, Disabled, 9, 1", "B, Disabled, 9, 2"], {"CUDA_VISIBLE_DEVICES": "GPU-1f"}, [2]),
        (["A, Disabled, 9, 1", "B, Disabled, 9, 2"], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [1, 2]),
        (["A, Disabled, 9, 1", "B, Disabled, 9, 2"], {}, []),
        (["A, Enabled, 9, 1", "A, Disabled, 9, 2"], {}, []),
        (["A, Disabled, 9, 1"], {"CUDA_VISIBLE_DEVICES": "MIG-1f"}, []),
        (["A, [N/A], [N/A], [N/A]"], {}, []),
    ],
)
def test_memory_is_read_only_where_it_is_surely_that_gpus(install_gpus, monkeypatch, gpus, environment, free):
    install_gpus(*gpus)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert machine.gpu_memory() == [(9 << 20, mebibytes << 20) for mebibytes in free]


def test_a_node_needs_only_its_own_share_of_gpus(launch, monkeypatch, capsys):
    layout = f"--nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:{free_port()} --dist-timeout 0.01"
    with pytest.raises(ConfigError, match="the model does not fit: GPU 1 has"):
        launch("70B", [H100, H100.replace("81000", "20000")], f"serve --tp 4 {layout}")
    with pytest.raises(PdspecError, match="cannot join node 0"):  # which comes after that check
        launch("70B", [H100] * 2, f"serve --tp 4 {layout}")

    monkeypatch.setattr(dry_run, "visible_gpus", lambda: 2)
    assert main(f"serve --model owner/model --tp 16 {layout} --dry-run".split()) == 0
    assert "2 GPUs are visible, and the line needs 8" in capsys.readouterr().out
    by_gpu = '--disaggregation-ib-device {"0":"a","1":"b"}'
    assert make_config("m", f"--tp 4 {layout} {by_gpu}").transfer.rdma_devices == ("a", "b")


def test_up_warns_of_nothing_where_each_worker_has_its_own_gpus(launch, caplog):
    assert launch("70B", [H100] * 8, "up --tp 4") == [
        "--base-gpu-id=0 --mem-fraction-static=0.85 --disaggregation-mode=prefill",
        "--base-gpu-id=4 --mem-fraction-static=0.85 --disaggregation-mode=decode",
    ]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("gpu", "pools"), [(H100, "KV (about 432,000 tokens, against 154,000)"), ("GB10, [N/A], [N/A], [N/A]", "KV")]
)
def test_up_keeps_the_split_on_a_shared_gpu_and_names_serve(launch, caplog, gpu, pools):
    assert launch("8B", [gpu], "up") == [
        "--base-gpu-id=0 --mem-fraction-static=0.425 --disaggregation-mode=prefill",
        "--base-gpu-id=0 --mem-fraction-static=0.425 --disaggregation-mode=decode",
    ]
    (warning,) = caplog.messages
    assert warning.startswith("2 workers share GPU 0")
    assert "`pdspec serve`" in warning
    assert re.sub(r",\d{3}", ",000", warning).endswith(pools)


@pytest.mark.parametrize(
    ("size", "gpus", "flags", "own"),
    [
        ("70B", [H100] * 4, "--tp 4", "--mem-fraction-static=0.85 "),
        ("8B", [H100.replace("81000", "40000")], "", "--mem-fraction-static=0.85 "),
        ("8B", [H100], "--mem-fraction-static 0.8", ""),
        ("8B", [H100], "--max-total-tokens 300000", ""),
    ],
)
def test_up_colocates_where_two_copies_cannot_fit(launch, caplog, size, gpus, flags, own):
    assert launch(size, gpus, f"up {flags}") == [f"--base-gpu-id=0 {own}--disaggregation-mode=null"]
    (warning,) = caplog.messages
    assert "two copies of the model do not fit: GPU 0 has" in warning


@pytest.mark.parametrize("flags", ["--mem-fraction-static 0.4", "--max-total-tokens 100000"])
def test_pools_that_the_user_has_sized_to_fit_keep_the_split(launch, flags):
    assert len(launch("8B", [H100], f"up {flags}")) == 2


@pytest.mark.parametrize(
    ("size", "gpus", "command", "named"),
    [
        ("70B", [H100] * 2, "up", "GPU 0 has 84.9 GB free of 85.5, and a worker needs 141.1 GB for weights"),
        ("70B", [H100] * 2, "serve", "a worker needs 141.1 GB for weights"),
        ("70B", [H100] * 3 + [H100.replace("81000", "9000")], "serve --tp 4", "GPU 3 has 9.4 GB free"),
        ("70B", [H100] * 8, "up --tp 4 --prefill 2", "3 workers do not fit: GPU 0 .* Lower --prefill"),
        ("8B", [H100], "up --max-total-tokens 600000", "78.6 GB for --max-total-tokens 600000"),
        ("8B", [H100], "up --mem-fraction-static 0.1", r"--mem-fraction-static 0.1 \(8.6 GB\)"),
    ],
)
def test_what_cannot_fit_is_refused_before_weights_are_fetched(launch, monkeypatch, size, gpus, command, named):
    monkeypatch.delattr(up, "_download")
    with pytest.raises(ConfigError, match=named):
        launch(size, gpus, command)


COLOCATING_UP = """
import sys
from pdspec.launch import cli
from pdspec.launch import up
up.visible_gpus = lambda: 1
up.keeps_split = lambda *arguments: False
start = up.Child
up.Child = lambda flags, environment: start([*flags, "--device=cpu"], environment)
sys.exit(cli.main())
"""


def test_up_serves_through_a_colocated_worker(tiny, tmp_path):
    (tmp_path / "colocating.py").write_text(COLOCATING_UP)
    flags = "--device cuda --max-total-tokens 512 --speculative-algorithm NONE --no-prefill-fallback"
    with Process(f"colocating up --model {tiny} {flags}", env={"PYTHONPATH": str(tmp_path)}) as cluster:
        response = cluster.wait_for_all_roles().ok("/generate", generate_body([1, 2, 3], 5))
        assert len(response["output_ids"]) == 5
        assert len(cluster.family()) == 2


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
