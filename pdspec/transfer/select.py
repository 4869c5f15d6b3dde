"""Chooses a transport, and the UCX settings that go with the flags. Does not import torch."""

import importlib.util
import ipaddress
from pathlib import Path
from typing import TYPE_CHECKING

from pdspec.core.config import TransferConfig
from pdspec.core.errors import ConfigError
from pdspec.transfer.interface import Transport

if TYPE_CHECKING:
    from torch import Tensor

RDMA_DEVICES = Path("/sys/class/infiniband")


def choose_backend(config: TransferConfig) -> str:
    has_nixl = importlib.util.find_spec("nixl_cu13") is not None
    backend = config.backend or ("nixl" if has_nixl or config.rdma_devices else "zmq")
    if backend == "nixl" and not has_nixl:
        raise ConfigError("the nixl transport needs the package nixl-cu13, which is for Linux only; zmq needs nothing")
    if config.rdma_devices and backend != "nixl":
        raise ConfigError("--disaggregation-ib-device needs the nixl transport, since zmq has only TCP")
    for device in config.rdma_devices:
        if not (RDMA_DEVICES / device.partition(":")[0]).exists():
            present = ", ".join(sorted(path.name for path in RDMA_DEVICES.glob("*"))) or "none"
            raise ConfigError(f"--disaggregation-ib-device: this host has no RDMA device {device}; it has {present}")
    return backend


def ucx_settings(config: TransferConfig, gpu: bool = False) -> dict[str, str]:
    """Defaults for UCX's environment variables."""
    cuda = ",cuda_copy,cuda_ipc" * gpu
    if config.rdma_devices:  # without tcp, so that nothing falls back to it unseen
        ports = [device if ":" in device else f"{device}:1" for device in config.rdma_devices]
        return {"UCX_TLS": f"rc,sm,self{cuda}", "UCX_NET_DEVICES": ",".join(ports)}
    settings = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}  # over twice the default's bandwidth
    if _is_loopback(config.host):
        settings |= {"UCX_TLS": f"sm,tcp{cuda}", "UCX_NET_DEVICES": "lo"}
    return settings


def open_transport(config: TransferConfig, pool: "Tensor", boot_id: str) -> Transport:
    if choose_backend(config) == "nixl":
        from pdspec.transfer.nixl import NixlTransport

        return NixlTransport(pool, boot_id, config.ucx)
    from pdspec.transfer.zeromq import ZmqTransport

    return ZmqTransport(pool, config.host, config.timeout, config.encrypted)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
