"""Opens one rank's stores, and names what its pages were computed by."""

import json
import logging
from typing import NamedTuple

import torch

from pdspec.core.config import TierConfig
from pdspec.core.errors import ConfigError
from pdspec.core.identity import NUMERICS_VERSION, identify
from pdspec.device.memory import free_bytes
from pdspec.runner.load import Loaded, describe
from pdspec.tiers.entries import HEADER_BYTES
from pdspec.tiers.folder import Folder
from pdspec.tiers.host import HostMemory
from pdspec.tiers.shard import Shard
from pdspec.tiers.store import Store
from pdspec.tiers.threads import in_thread

log = logging.getLogger(__name__)

OPEN_SECONDS = 10.0
_POOLS_IN_HOST = 2  # the default size of host memory, as in SGLang
_DEFAULT_HOST_SHARE = 0.5  # but at most this part of what is free
_MOST_HOST_SHARE = 0.8


class Opened(NamedTuple):
    store: Store
    id: str  # see Store.open


def open_storage(config: TierConfig) -> Opened | None:
    """Before the weights are read, so that a wrong path is refused at once. A full or slow disk is not."""
    if not config.folder:
        return None
    store = Folder(config.folder, config.size)
    try:
        return Opened(store, in_thread(store.open).result(OPEN_SECONDS))
    except OSError as error:  # a TimeoutError is one too
        problem = error.strerror or f"it has not answered in {OPEN_SECONDS:g} s"
        log.warning("--hicache-storage-dir %s is not ready, and will be tried again: %s", config.folder, problem)
        return Opened(store, "")


def open_shards(loaded: Loaded, storage: Opened | None) -> list[Shard]:
    """The faster first."""
    config = loaded.sizes.config
    stores = []
    if config.tiers.host:
        stores.append(Opened(HostMemory(_host_bytes(loaded)), ""))
    if storage:
        stores.append(storage)
    largest = HEADER_BYTES + max(loaded.sizes.tables.snapshot_pages, 1) * loaded.sizes.page_bytes
    if config.tiers.size and stores and config.tiers.size < largest * config.device.tp_size:
        raise ConfigError(f"--hicache-size is in GB, and {config.tiers.size / 1e9:g} is too small for one entry")
    return [Shard(store, origin_of(loaded), loaded.pool, loaded.sizes.rank.number, id) for store, id in stores]


def origin_of(loaded: Loaded) -> str:
    """All that decides a page's bytes, beside its tokens. Paths, roles, batching and tree shapes do not."""
    sizes = loaded.sizes
    device = loaded.pool.device
    fields = {
        "numerics": NUMERICS_VERSION,
        "config": identify(loaded.target.config),
        "weights": loaded.digest,
        "formats": loaded.dtype,
        "draft": [loaded.draft.algorithm, loaded.draft_identity] if loaded.draft else None,
        "page": [sizes.page_size, str(loaded.layout), str(sizes.tables)],
        "state": sizes.state.page_floats if sizes.state else None,
        "rank": [*sizes.rank, sizes.config.device.ep_size],
        "device": describe(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability(),
        "kernels": [loaded.kernels.name, *sorted(loaded.fallbacks)],
        "torch": str(torch.__version__),  # it makes the rope tables, and runs vision towers
    }
    return json.dumps(fields, sort_keys=True)


def _host_bytes(loaded: Loaded) -> int:
    """This rank's share."""
    config = loaded.sizes.config
    pool_bytes = loaded.pool.numel()
    free = free_bytes(torch.device("cpu")) // config.device.local_size
    share = int(min(_POOLS_IN_HOST * pool_bytes, _DEFAULT_HOST_SHARE * free))
    if size := config.tiers.size:
        asked = size // config.device.tp_size
        state = f"--hicache-size {size / 1e9:g} is too large for host memory, of which a rank has {free / 1e9:.1f} GB"
        if asked <= _MOST_HOST_SHARE * free:
            share = asked
        elif config.tiers.folder:
            log.info("%s. It bounds the folder, and host memory takes its default", state)
        else:
            raise ConfigError(state)
    if share <= pool_bytes and not loaded.sizes.rank.number:
        log.warning(
            "The host tier (%.1f GB a rank) keeps copies of the pool's pages (%.1f GB), and is too small to add much",
            *(share / 1e9, pool_bytes / 1e9),
        )
    return share
