"""Chooses a transport, and the UCX settings that go with the flags. Does not import torch."""

import importlib.util
import ipaddress
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from pdspec.core.config import TransferConfig
from pdspec.core.errors import ConfigError
from pdspec.transfer.interface import Transport

if TYPE_CHECKING:
    from torch import Tensor

RDMA_DEVICES = Path("/sys/class/infiniband")

# UCX then prints, once for each kind of peer, a table of the transports that its reads go over.
UCX_SHOW_READS = {"UCX_PROTO_INFO": "*ucp_get*"}

_UCX_FOR_GPUS = {
    # Otherwise UCX reads by CUDA IPC only on a host with NVLink.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # The cache keeps a peer's pool mapped, and so allocated, until this process exits: even once
    # the peer has died and its connection is closed.
    "UCX_CUDA_IPC_CACHE": "n",
    # With no socket to close, this notices a peer's death. Its replacement will soon need the memory.
    "UCX_KEEPALIVE_INTERVAL": "2s",
}


def choose_backend(config: TransferConfig) -> str:
    has_nixl = importlib.util.find_spec("nixl_cu13") is not None
    backend = config.backend or ("nixl" if has_nixl or config.rdma_devices else "zmq")
    if backend != "zmq" and not has_nixl:
        raise ConfigError(
            f"the {backend} transport needs the package nixl-cu13, which is for Linux only; zmq needs nothing"
        )
    if config.rdma_devices and backend != "nixl":
        reason = {"zmq": "zmq has only TCP", "libfabric": "libfabric chooses its own devices"}[backend]
        raise ConfigError(f"--disaggregation-ib-device needs the nixl transport, since {reason}")
    for device in config.rdma_devices:
        if not (RDMA_DEVICES / device.partition(":")[0]).exists():
            present = ", ".join(sorted(path.name for path in RDMA_DEVICES.glob("*"))) or "none"
            raise ConfigError(f"--disaggregation-ib-device: this host has no RDMA device {device}; it has {present}")
    return backend


def transport_settings(config: TransferConfig, gpu: bool = False) -> dict[str, str]:
    """Defaults for the environment variables of the library under the chosen transport."""
    if config.backend != "libfabric":
        return ucx_settings(config, gpu)
    interface = interface_of(config.host)
    if not interface:
        return {}
    return {"FI_TCP_IFACE": interface}  # for a host without EFA or Slingshot


def ucx_settings(config: TransferConfig, gpu: bool = False) -> dict[str, str]:
    """Defaults for UCX's environment variables."""
    settings: dict[str, str] = {}
    gpu_transports = []
    if gpu:
        settings |= _UCX_FOR_GPUS
        gpu_transports = ["cuda_copy", "cuda_ipc"]
    if config.rdma_devices:
        # `ib` is every verbs transport, with EFA's srd. There is no tcp, so that nothing falls back to it unseen.
        ports = [device if ":" in device else f"{device}:1" for device in config.rdma_devices]
        settings["UCX_TLS"] = ",".join(["ib", "sm", "self", *gpu_transports])
        settings["UCX_NET_DEVICES"] = ",".join(ports)
        return settings
    settings["UCX_TCP_TX_SEG_SIZE"] = "256k"  # with the next, over twice the default's bandwidth
    settings["UCX_TCP_RX_SEG_SIZE"] = "256k"
    interface = interface_of(config.host)
    if interface == "lo":
        settings["UCX_TLS"] = ",".join(["sm", "tcp", *gpu_transports])
        settings["UCX_NET_DEVICES"] = "lo"
    elif interface:
        # RDMA ports are not IP interfaces, so --host says nothing about them.
        # `lo` is for a peer that has only that.
        ports = [port for port, state in rdma_ports().items() if state == "ACTIVE"]
        settings["UCX_NET_DEVICES"] = ",".join([interface, "lo", *ports])
        settings["UCX_TCP_BRIDGE_ENABLE"] = "y"  # or UCX would pass over the interface if it is a bridge
    return settings


def rdma_ports() -> dict[str, str]:
    """The state of each, by UCX's name for it, as in `{"mlx5_0:1": "ACTIVE"}`."""
    files = sorted(RDMA_DEVICES.glob("*/ports/*/state"))
    return {f"{file.parents[2].name}:{file.parent.name}": file.read_text().split()[-1] for file in files}


def open_transport(config: TransferConfig, pool: "Tensor", boot_id: str) -> Transport:
    backend = choose_backend(config)
    if backend != "zmq":
        from pdspec.transfer.nixl import NixlTransport

        return NixlTransport(pool, boot_id, config.ucx, backend)
    from pdspec.transfer.zeromq import ZmqTransport

    return ZmqTransport(pool, config.host, config.timeout, config.encrypted, config.names_host)


def interface_of(host: str) -> str | None:
    """The network interface that has the host's address. None for a wildcard address."""
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(host, None, address_family)[0][4][0])
    except OSError:
        return None
    if address.is_loopback:
        return "lo"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        # Without the scope of fe80::1%eth0, and the alias of eth0:1.
        if any(entry.address.partition("%")[0] == str(address) for entry in entries):
            return name.partition(":")[0]
    return None
