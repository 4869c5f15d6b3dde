"""Workers on a Ray cluster. Ray places and watches them; their requests and KV never pass through it."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.launch.children import Child

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise ConfigError("--ray-address needs an extra: pip install 'pdspec[ray]'") from None

log = logging.getLogger(__name__)


class _WorkerActor:
    """An actor that runs one worker on its node. Ray shows it only the GPUs of its placement group."""

    def start(self, flags: list[str], environment: Mapping[str, str]) -> str:
        self._child = Child(flags, environment, ray.util.get_node_ip_address())
        return self._child.url

    def wait(self) -> int:
        return self._child.wait()

    def terminate(self) -> None:
        self._child.terminate()


class RayWorker:
    """Like Child. Its `url` is empty until Ray has found it a node."""

    def __init__(self, flags: list[str], environment: Mapping[str, str], needs: dict[str, int]) -> None:
        # One bundle: a worker's ranks share a node, as their collectives need its fast links.
        self._group = ray.util.placement_group([dict(needs)])
        actor_class = ray.remote(_WorkerActor).options(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group),
        )
        self._actor: Any = actor_class.remote()
        self.url = ""
        # The worker's URL, and once that has come, its exit status.
        self._awaited = self._actor.start.remote(flags, dict(environment))

    def status(self) -> int | None:
        if not ray.wait([self._awaited], timeout=0)[0]:
            return None
        try:
            result = ray.get(self._awaited)
        except ray.exceptions.RayError as error:
            log.warning("Ray lost a worker: %s", error)
            return 1
        if self.url:
            return int(result)
        self.url = result
        self._awaited = self._actor.wait.remote()
        return None

    def terminate(self) -> None:
        self._actor.terminate.remote()

    def stop(self, seconds: float) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.wait([self._awaited], timeout=seconds if self.url else 0)
            ray.kill(self._actor)
            ray.util.remove_placement_group(self._group)


def connect(address: str) -> bool:
    """Whether the cluster has GPUs."""
    try:
        ray.init(address, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot reach Ray at --ray-address {address}: {error}") from error
    return bool(ray.cluster_resources().get("GPU"))


def share_cluster(config: EngineConfig, threads: int | None, workers: int) -> tuple[dict[str, int], list[str]]:
    """What each worker needs of Ray, and the flags that keep it within that."""
    resources = ray.cluster_resources()
    ranks = config.device.tp_size
    if config.device.kind == "cuda":
        needs = {"CPU": ranks, "GPU": ranks}
        flags = ["--device=cuda", "--base-gpu-id=0"]
    else:
        node_cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        smallest_node = min(cpus for cpus in node_cpus if cpus)
        threads = threads or max(1, min(smallest_node, int(resources["CPU"]) // workers))
        needs = {"CPU": threads}
        flags = ["--device=cpu", f"--threads={threads}"]
    for name, count in needs.items():
        needed = count * workers
        present = resources.get(name, 0)
        if present < needed:
            log.warning("The workers need %d %ss and Ray has %d, so some wait", needed, name, present)
    return needs, flags
