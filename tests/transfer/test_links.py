"""The settings that choose a link, and what is said about it."""

import logging
import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

from pdspec.core.config import TransferConfig
from pdspec.core.errors import ConfigError, TransferError
from pdspec.launch.network import apply_network_settings
from pdspec.transfer import measure, select
from pdspec.transfer.links import Location, ipc_obstacles, ucx_link
from pdspec.transfer.measure import measure_link
from tests.support.cluster import make_config
from tests.support.processes import HAS_NIXL

CPU = torch.device("cpu")
needs_nixl = pytest.mark.skipif(not HAS_NIXL, reason="NIXL is for Linux")


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Two Ethernet interfaces, and two RDMA cards of which one is down."""
    addresses = {"lo": ["127.0.0.1"], "eth0": ["192.0.2.5", "2001:db8::5"], "eth1:0": ["198.51.100.5"]}
    entries = {name: [SimpleNamespace(address=each) for each in own] for name, own in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    for card, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        port = tmp_path / card / "ports" / "1"
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    monkeypatch.setattr(select, "RDMA_DEVICES", tmp_path)


@pytest.mark.parametrize(
    ("address", "devices"),
    [
        ("192.0.2.5", "eth0,lo,mlx5_0:1"),
        ("2001:db8::5", "eth0,lo,mlx5_0:1"),
        ("198.51.100.5", "eth1,lo,mlx5_0:1"),
        ("127.0.0.2", "lo"),
        ("::1", "lo"),
        ("localhost", "lo"),
        ("0.0.0.0", None),
        ("::", None),
    ],
)
def test_ucx_keeps_to_the_interface_of_the_host_flag_and_to_rdma(host, address, devices):
    assert select.ucx_settings(TransferConfig(host=address)).get("UCX_NET_DEVICES") == devices


def test_a_host_name_counts_as_its_address(host, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: [(0, 0, 0, "", ("198.51.100.5", 0))])
    assert select.transport_settings(TransferConfig("libfabric", "node-7")) == {"FI_TCP_IFACE": "eth1"}


@needs_nixl
def test_libfabric_is_a_transport_of_its_own_and_takes_no_devices(host):
    flags = "--disaggregation-transfer-backend libfabric"
    assert select.choose_backend(make_config("m", flags).transfer) == "libfabric"
    with pytest.raises(ConfigError, match="libfabric chooses its own devices"):
        select.choose_backend(make_config("m", f"{flags} --disaggregation-ib-device mlx5_0").transfer)


@needs_nixl
@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_gpu_worker_turns_cuda_ipc_on_and_warns_of_what_defeats_it(environment, caplog, log_format):
    environment |= {"UCX_CUDA_IPC_CACHE": "y", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with caplog.at_level(logging.WARNING, "pdspec"):
        apply_network_settings(make_config("m", "--device cuda", "prefill"), log_format)
    assert environment["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"
    assert environment["UCX_CUDA_IPC_CACHE"] == "y"
    assert ("UCX_PROTO_INFO" in environment) == (log_format == "text")
    (warning,) = caplog.messages
    assert warning.endswith("PYTORCH_CUDA_ALLOC_CONF has expandable_segments:True")


@pytest.mark.parametrize(
    ("name", "value", "defeats"),
    [
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False", False),
        ("UCX_TLS", "rc,cuda_copy", True),
        ("UCX_TLS", "^cuda_ipc", True),
        ("UCX_TLS", "rc,cuda", False),
        ("UCX_TLS", "^tcp", False),
    ],
)
def test_settings_that_defeat_cuda_ipc(name, value, defeats):
    assert [name in obstacle for obstacle in ipc_obstacles({name: value})] == ([True] if defeats else [])


def test_pid_namespaces_matter_only_within_a_machine(environment):
    ours = Location("machine", "1")
    apart = ucx_link(ours, Location("machine", "2"), gpu=True)
    assert "separate PID namespaces" in apart.problem(5e9)
    assert apart.problem(40e9) == ""
    for theirs in (ours, Location("other", "2"), Location()):
        assert ucx_link(ours, theirs, gpu=True).problem(5e9) == ""


@needs_nixl
def test_a_read_between_two_processes_is_measured_and_ucx_names_its_link():
    before = dict(os.environ)
    measurement = measure_link("nixl", CPU, {"UCX_TLS": "tcp", "UCX_TCP_NODELAY": "y"})
    assert measurement.link.endswith(" over tcp/lo")
    assert measurement.bytes_per_second > 0
    assert measurement.fix == ""
    assert os.environ == before


def test_a_reader_that_crashes_is_reported(monkeypatch):
    monkeypatch.setattr(measure, "_PAGES", 1)
    with pytest.raises(TransferError, match="exited with status 1"):
        measure_link("zmq", CPU, {"PYTHONHASHSEED": "nonsense"})
