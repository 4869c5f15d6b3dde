"""Whether workers fit their GPUs, worked out before any weights are fetched or loaded."""

import logging
from collections import Counter
from collections.abc import Sequence

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.footprint import Footprint
from pdspec.launch.footprints import read_footprints
from pdspec.launch.machine import GpuMemory, gpu_memory

log = logging.getLogger(__name__)

# A worker's memory beside its weights and pool. Nothing is refused unless it fails even with the least.
_MIN_OVERHEAD = 512 << 20
USUAL_OVERHEAD = 1536 << 20
# A split that leaves a worker less KV than this, and less than one context, is of no use.
USEFUL_TOKENS = 4096


class _Gpu:
    """One GPU, and the rank that each of its workers puts on it."""

    def __init__(
        self, number: int, memory: GpuMemory, footprint: Footprint, config: EngineConfig, divide: bool
    ) -> None:
        """With `divide`, its workers split --mem-fraction-static between them. Otherwise each has all of it."""
        self.number = number
        self.memory = memory
        self.footprint = footprint
        self._config = config
        self._divide = divide

    def tokens(self, workers: int, overhead: int) -> int:
        """The KV that the last of `workers` to start has room for. Zero where it would refuse to start."""
        settings = self._config.memory
        fixed = self.footprint.weight_bytes + self.footprint.reserve_bytes
        free = self.memory.free - workers * overhead
        if settings.max_tokens:
            needed = fixed + settings.max_tokens * self.footprint.token_bytes
            return settings.max_tokens if workers * needed <= free else 0
        allowed = int(self.memory.total * settings.fraction)
        if self._divide:
            allowed //= workers
        left = min(allowed, free - (workers - 1) * allowed)
        return max(0, left - fixed) // self.footprint.token_bytes

    def can_start(self, workers: int) -> bool:
        return self.tokens(workers, _MIN_OVERHEAD) >= self._config.scheduler.page_size

    def suits(self, workers: int) -> bool:
        useful = self._config.memory.max_tokens or min(USEFUL_TOKENS, self.footprint.context_length)
        return self.tokens(workers, USUAL_OVERHEAD) >= useful

    def describe(self, workers: int) -> str:
        settings = self._config.memory
        needs = f"{self.footprint.weight_bytes / 1e9:.1f} GB for weights"
        if settings.max_tokens:
            kv = settings.max_tokens * self.footprint.token_bytes + self.footprint.reserve_bytes
            needs += f" and {kv / 1e9:.1f} GB for --max-total-tokens {settings.max_tokens}"
        else:
            fraction = settings.fraction / workers if self._divide else settings.fraction
            needs += f", and room for KV, within --mem-fraction-static {fraction:g}"
            needs += f" ({self.memory.total * fraction / 1e9:.1f} GB)"
        state = f"GPU {self.number} has {self.memory.free / 1e9:.1f} GB free of {self.memory.total / 1e9:.1f}"
        who = "a worker" if workers == 1 else f"each of {workers} workers"
        return f"{state}, and {who} needs {needs}"


def check_worker_fits(config: EngineConfig) -> None:
    if config.device.kind == "cuda":
        _check_alone(_gpus(config, config.device.first_gpu, divide=False))


def keeps_split(config: EngineConfig, first_gpus: Sequence[int], divide: bool) -> bool:
    """False where one prefill and one decode worker must become a colocated one.

    `first_gpus` has each worker's first GPU. Any other cluster that cannot fit is refused.
    """
    counts = Counter(first_gpus)
    gpus = {first: _gpus(config, first, divide) for first in counts}
    for own in gpus.values():
        _check_alone(own)
    shared = {first: workers for first, workers in counts.items() if workers > 1}
    for first, workers in shared.items():
        tight = [gpu for gpu in gpus[first] if not gpu.suits(workers)]
        if tight and len(first_gpus) == 2:
            log.warning(
                "Running one colocated worker, as `pdspec serve` does, since two copies of the model do not fit: %s",
                tight[0].describe(workers),
            )
            return False
        if full := [gpu for gpu in gpus[first] if not gpu.can_start(workers)]:
            raise ConfigError(
                f"{len(first_gpus)} workers do not fit: {full[0].describe(workers)}. "
                "Lower --prefill or --decode, or run `pdspec serve`, which needs one copy of the model"
            )
    for first, workers in shared.items():
        _warn_of_sharing(config, first, workers, gpus[first])
    return True


def _gpus(config: EngineConfig, first: int, divide: bool) -> list[_Gpu]:
    """Those of the worker whose ranks on this host start at `first`. Empty where their memory is unknown."""
    size = config.device.local_size
    memories = gpu_memory()[first : first + size]
    if len(memories) < size:
        return []
    footprints = read_footprints(config)[config.device.local_ranks.start :]
    return [_Gpu(first + rank, memories[rank], footprints[rank], config, divide) for rank in range(size)]


def _check_alone(gpus: list[_Gpu]) -> None:
    for gpu in gpus:
        if not gpu.can_start(1):
            raise ConfigError(
                f"the model does not fit: {gpu.describe(1)}. "
                "Raise --tp-size, change the flag named, or stop what else is using the GPU"
            )


def _warn_of_sharing(config: EngineConfig, first: int, workers: int, gpus: list[_Gpu]) -> None:
    last = first + config.device.tp_size - 1
    names = f"GPU {first}" if last == first else f"GPUs {first} to {last}"
    pools = ""
    if gpus and not config.memory.max_tokens:
        each = min(gpu.tokens(workers, USUAL_OVERHEAD) for gpu in gpus)
        alone = min(gpu.tokens(1, USUAL_OVERHEAD) for gpu in gpus)
        pools = f" (about {alone:,} tokens, against {each:,})"
    log.warning(
        "%d workers share %s, so each loads the model and they take turns. "
        "`pdspec serve` runs one colocated worker there, with more room for KV%s",
        workers,
        names,
        pools,
    )
