"""Sets the environment of the libraries under a worker's collectives and KV transport. A user's own setting wins."""

import dataclasses
import logging
import os
import sys

from pdspec.core.config import EngineConfig
from pdspec.core.worker import COLOCATED
from pdspec.transfer.links import ipc_obstacles
from pdspec.transfer.select import UCX_SHOW_READS, choose_backend, interface_of, transport_settings

log = logging.getLogger(__name__)


def apply_network_settings(config: EngineConfig, log_format: str, node_host: str = "127.0.0.1") -> EngineConfig:
    """`node_host` is the address at which the worker's other nodes reach this one."""
    gpu = config.device.kind == "cuda"
    defaults = _collective_settings(node_host) | transport_settings(config.transfer, gpu)
    if gpu and log_format == "text":
        defaults |= UCX_SHOW_READS
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if gpu and config.role != COLOCATED and choose_backend(config.transfer) == "nixl":
        for obstacle in ipc_obstacles(os.environ):
            log.warning("KV cannot move between this machine's GPUs by CUDA IPC, as %s", obstacle)
    transports = os.environ.get("UCX_TLS", "all")
    devices = os.environ.get("UCX_NET_DEVICES", "all")
    ucx = f"transports {transports} on devices {devices}"
    return dataclasses.replace(config, transfer=dataclasses.replace(config.transfer, ucx=ucx))


def _collective_settings(node_host: str) -> dict[str, str]:
    """Ranks listen on one interface, and nothing else calls them. NCCL finds RDMA cards whatever it is."""
    interface = interface_of(node_host)
    if not interface:
        return {}
    if interface == "lo" and sys.platform != "linux":
        interface = "lo0"
    # Without the =, NCCL would take it as the start of a name.
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
