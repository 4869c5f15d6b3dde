"""Workers on a Ray cluster. Ray places and watches them; their requests and KV never pass through it."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.launch.children import Child
from pdspec.launch.http import bind
from pdspec.rpc import streams

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise ConfigError("--ray-address needs an extra: pip install 'pdspec[ray]'") from None

log = logging.getLogger(__name__)

_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")
_PATH_SUFFIXES = ("_HOME", "_CACHE", "_PATH")


class _WorkerActor:
    """An actor that runs one node of a worker. Ray shows it only the GPUs of its bundle."""

    def free_address(self) -> str:
        with bind(ray.util.get_node_ip_address(), 0) as sock:
            return streams.address(*sock.getsockname()[:2])

    def start(self, flags: list[str], environment: Mapping[str, str], node_rank: int, meeting: str | None) -> str:
        if meeting:
            flags = [*flags, f"--node-rank={node_rank}", f"--dist-init-addr={meeting}"]
        self._child = Child(flags, for_this_node(environment), ray.util.get_node_ip_address())
        return self._child.url

    def wait(self) -> int:
        return self._child.wait()

    def terminate(self) -> None:
        self._child.terminate()


class RayWorker:
    """Like Child. Its `url` is empty until Ray has placed all its nodes, and it has ended once any of them has."""

    def __init__(self, flags: list[str], environment: Mapping[str, str], needs: dict[str, int], nnodes: int) -> None:
        # A bundle for each node, whose ranks need its fast links. Ray grants all of them or none.
        self._group = ray.util.placement_group([dict(needs) for _ in range(nnodes)], strategy="STRICT_SPREAD")
        self._actors: list[Any] = []
        for node_rank in range(nnodes):
            actor_class = ray.remote(_WorkerActor).options(
                num_cpus=needs["CPU"],
                num_gpus=needs.get("GPU", 0),
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, node_rank),
            )
            self._actors.append(actor_class.remote())
        meeting = self._actors[0].free_address.remote() if nnodes > 1 else None
        self.url = ""
        # Each node's URL, and once those have come, its exit status. Ray gives `start` the value of `meeting`.
        # Secrets go as an argument, since Ray writes a runtime_env to its logs and shows it on its dashboard.
        self._awaited = [
            actor.start.remote(flags, {**hub_variables(), **environment}, node_rank, meeting)
            for node_rank, actor in enumerate(self._actors)
        ]

    def status(self) -> int | None:
        done, pending = ray.wait(self._awaited, num_returns=len(self._awaited), timeout=0)
        try:
            results = ray.get(done)
        except ray.exceptions.RayError as error:
            log.warning("Ray lost a worker: %s", error)
            return 1
        if self.url and results:
            return int(results[0])
        if not pending:
            self.url = results[0]
            self._awaited = [actor.wait.remote() for actor in self._actors]
        return None

    def terminate(self) -> None:
        self._actors[0].terminate.remote()  # node 0 drains, and then stops the others

    def stop(self, seconds: float) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.wait(self._awaited, num_returns=len(self._awaited), timeout=seconds if self.url else 0)
            for actor in self._actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._group)


def hub_variables() -> dict[str, str]:
    """This process's settings for the Hugging Face hub, such as its token. Ray's actors do not inherit them."""
    return {name: value for name, value in os.environ.items() if name.startswith(_HUB_PREFIXES) and value}


def for_this_node(environment: Mapping[str, str]) -> dict[str, str]:
    """A path from the balancer's machine holds only on a node that has it, and that has chosen none of its own."""

    def holds(name: str, value: str) -> bool:
        if not name.endswith(_PATH_SUFFIXES):
            return True
        return name not in os.environ and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111

    return {name: value for name, value in environment.items() if holds(name, value)}


def connect(address: str) -> None:
    try:
        ray.init(address, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot reach Ray at --ray-address {address}: {error}") from error


def choose_device() -> str:
    """For --device auto. Ray counts only the nodes that are up, and not those that its autoscaler could add."""
    resources = ray.cluster_resources()
    if resources.get("GPU"):
        return "cuda"
    if not resources.get("CPU"):
        raise ConfigError(
            "Ray's nodes have no CPUs and no GPUs now, so --device auto cannot choose. Add nodes, "
            "or give --device cuda, or --device cpu with --threads, and the workers will wait for theirs"
        )
    log.warning(
        "Ray has no GPUs now, so the workers run on CPU. If its GPU nodes are scaled to zero, give --device cuda, "
        "and the workers will ask for them and wait. --device cpu silences this"
    )
    return "cpu"


def share_cluster(config: EngineConfig, threads: int | None, workers: int) -> tuple[dict[str, int], list[str]]:
    """What each node of a worker needs of Ray, and the flags that keep it within that."""
    resources = ray.cluster_resources()
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    ranks = config.device.local_size
    nnodes = config.device.nnodes
    bundles = workers * nnodes
    if config.device.kind == "cuda":
        needs = {"CPU": ranks, "GPU": ranks}
        flags = ["--device=cuda", "--base-gpu-id=0"]
    else:
        threads = threads or _even_share(alive, bundles)
        needs = {"CPU": threads}
        flags = ["--device=cpu", f"--threads={threads}"]
    for name, count in needs.items():
        needed = count * bundles
        present = resources.get(name, 0)
        if present < needed:
            log.warning("The workers need %d %ss and Ray has %d, so some wait", needed, name, present)
    suitable = sum(all(has.get(name, 0) >= count for name, count in needs.items()) for has in alive)
    if suitable < nnodes:
        log.warning("A worker needs %d of Ray's nodes with %s, and there are %d, so it waits", nnodes, needs, suitable)
    return needs, flags


def _even_share(nodes: list[dict[str, float]], bundles: int) -> int:
    """The CPUs of each bundle."""
    node_cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not node_cpus:
        raise ConfigError(
            "Ray's nodes have no CPUs now, so there are none to share out. "
            "Add nodes, or give --threads, and each worker will wait for a node with that many"
        )
    return max(1, min(*node_cpus, sum(node_cpus) // bundles))
