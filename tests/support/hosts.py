"""Hosts as network namespaces on one bridge. The machine's own network is not touched."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.support.processes import Process

_CLONE_NEWNET = 0x40000000
# Other tests keep these libraries on loopback. UCX is also kept from the memory that namespaces share.
_OWN_NETWORK = ["env", "-u", "UCX_NET_DEVICES", "-u", "GLOO_SOCKET_IFNAME", "UCX_TLS=tcp"]


class Host(NamedTuple):
    address: str
    port: str  # its interface on the bridge
    prefix: list[str]  # runs a command there

    def start(self, command, env=None):
        return Process(command, env=env, host=self.address, prefix=[*self.prefix, *_OWN_NETWORK])

    def unplug(self):
        """Nothing more arrives or leaves, and no socket is closed."""
        _ip(f"link set {self.port} nomaster")


@contextlib.contextmanager
def hosts(count):
    """Meanwhile the calling thread, and all that it starts, is on their network too."""
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("network namespaces need Linux, with iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as stack:
        outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        stack.callback(os.close, outside)
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        stack.callback(libc.setns, outside, _CLONE_NEWNET)
        _ip("link set lo up")
        _ip("link add hub type bridge")
        _ip("addr add 10.9.0.1/24 dev hub")
        _ip("link set hub up")
        yield [_add_host(stack, number) for number in range(2, 2 + count)]


def _add_host(stack, number):
    # The namespace lasts as long as this process, which ends when its input closes.
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    holder.stdout.readline()
    host = Host(f"10.9.0.{number}", f"port{number}", ["nsenter", f"--target={holder.pid}", "--net"])
    _ip(f"link add {host.port} type veth peer name eth0 netns {holder.pid}")
    _ip(f"link set {host.port} master hub up")
    _ip(f"addr add {host.address}/24 dev eth0", host.prefix)
    _ip("link set eth0 up", host.prefix)
    _ip("link set lo up", host.prefix)
    return host


def _ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)
