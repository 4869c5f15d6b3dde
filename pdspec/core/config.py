"""Settings, in small groups, so that each part is given only its own."""

import re
from dataclasses import dataclass, field

from pdspec.core.errors import ConfigError
from pdspec.core.worker import COLOCATED

MASK_BITS = 64  # a token's tree mask is one machine word
MTP = "MTP"  # the algorithm whose draft may lie in the target's own checkpoint


@dataclass(frozen=True, slots=True)
class ModelSource:
    path: str  # a folder, or a name on the Hugging Face hub
    revision: str | None = None
    download_dir: str | None = None
    dummy: bool = False
    overrides: str = ""  # a JSON object, to merge into config.json
    quantization: str | None = None  # how to round a 16-bit checkpoint, or a name of a quantised one's format

    def has_files_of(self, other: "ModelSource") -> bool:
        return (self.path, self.revision) == (other.path, other.revision)


@dataclass(frozen=True, slots=True)
class BatchTable:
    """A value that depends on the batch size, written as in `0-1|10,2-3|20`."""

    ranges: tuple[tuple[int, int, int], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "BatchTable":
        ranges: list[tuple[int, int, int]] = []
        for entry in text.split(","):
            match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\|(\d+)\s*", entry)
            if not match:
                raise ValueError(f"{entry!r} is not of the form FIRST-LAST|VALUE")
            first = int(match[1])
            last = int(match[2] or match[1])
            value = int(match[3])
            if first > last or any(first <= high and low <= last for low, high, _ in ranges):
                raise ValueError(f"the range in {entry!r} is empty or overlaps another")
            ranges.append((first, last, value))
        return cls(tuple(ranges))

    def get(self, batch_size: int, default: int) -> int:
        for first, last, value in self.ranges:
            if first <= batch_size <= last:
                return value
        return default

    @property
    def values(self) -> list[int]:
        return [value for _, _, value in self.ranges]


@dataclass(frozen=True, slots=True)
class NgramConfig:
    nodes: int = 12  # of a tree, counting its root
    min_window: int = 1
    max_window: int = 12
    min_breadth: int = 1
    max_breadth: int = 10
    match_type: str = "BFS"
    depth: int = 18
    capacity: int = 10_000_000
    nodes_by_batch: BatchTable = BatchTable()
    min_window_by_batch: BatchTable = BatchTable()

    def __post_init__(self) -> None:
        flag = "--speculative-ngram"
        _check_nodes(self.max_nodes)
        if min(self.nodes_by_batch.values, default=1) < 1:
            raise ConfigError("--speculative-num-draft-tokens counts the root, so it is at least 1")
        for window in (self.min_window, *self.min_window_by_batch.values):
            if not 1 <= window <= self.max_window:
                raise ConfigError(
                    f"{flag}-min-match-window-size is {window}, but must be from 1 to "
                    f"{flag}-max-match-window-size, which is {self.max_window}"
                )
        if self.max_window >= self.depth:
            raise ConfigError(
                f"{flag}-max-match-window-size ({self.max_window}) must be under {flag}-branch-length ({self.depth})"
            )
        if self.min_breadth > self.max_breadth:
            raise ConfigError(
                f"{flag}-min-bfs-breadth ({self.min_breadth}) is over {flag}-max-bfs-breadth ({self.max_breadth})"
            )
        if not self.depth < self.capacity < 2**31:
            raise ConfigError(
                f"{flag}-capacity ({self.capacity}) must be over {flag}-branch-length ({self.depth}) and under 2^31"
            )

    @property
    def max_nodes(self) -> int:
        return max([self.nodes, *self.nodes_by_batch.values])


@dataclass(frozen=True, slots=True)
class TreeShape:
    """A draft model's tree: `steps` deep, growing each level's `topk` best, cut to the best `nodes`."""

    steps: int
    topk: int
    nodes: int  # counting the root

    def __post_init__(self) -> None:
        _check_nodes(self.nodes)
        if self.scratch_slots > MASK_BITS:
            raise ConfigError(
                f"--speculative-eagle-topk x (--speculative-num-steps - 1) is {self.scratch_slots}, "
                f"but a tree mask holds {MASK_BITS} slots"
            )

    @property
    def scratch_slots(self) -> int:
        """The draft KV slots that growing a tree writes."""
        return self.topk * (self.steps - 1)

    @property
    def num_draft_tokens(self) -> int:
        return self.num_draft_tokens_at(self.steps)

    def num_draft_tokens_at(self, depth: int) -> int:
        """In a tree that is grown only `depth` deep."""
        if not depth:
            return 0
        candidates = self.topk + self.topk**2 * (depth - 1)
        return min(self.nodes - 1, candidates)


@dataclass(frozen=True, slots=True)
class DraftConfig:
    algorithm: str | None  # a value of --speculative-algorithm; None takes whatever the checkpoint is
    source: ModelSource
    tree: TreeShape
    token_map: str | None = None
    unset: tuple[str, ...] = ()  # the fields of `tree` that no flag gave, which the checkpoint may choose
    quantization_unset: bool = False  # whether no flag gave one, so that an MTP layer takes the target's


@dataclass(frozen=True, slots=True)
class SpeculationConfig:
    draft: DraftConfig | None = None
    ngram: NgramConfig | None = None
    adaptive: bool = True
    # With no flag for a drafter: the target's MTP layer, which takes the place of `ngram` if the checkpoint has one.
    default_draft: DraftConfig | None = None

    @property
    def max_nodes(self) -> int:
        """Of any drafter's tree, counting its root."""
        nodes = 1
        if self.draft:
            nodes += self.draft.tree.num_draft_tokens
        if self.ngram:
            nodes = max(nodes, self.ngram.max_nodes)
        return nodes


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    page_size: int = 16
    max_running: int = 128
    max_queued: int | None = None
    chunk_size: int = 512  # prompt tokens in one step
    prefix_cache: bool = True


@dataclass(frozen=True, slots=True)
class MemoryConfig:
    # On CPU, the KV pool's share of what is free once the weights are loaded.
    # On a GPU, the share of its total memory for weights and pool together.
    fraction: float = 0.25
    max_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class TierConfig:
    host: bool = False  # whether host memory stands behind the pool
    folder: str | None = None
    size: int | None = None  # of each tier, in bytes, over all of a worker's ranks


@dataclass(frozen=True, slots=True)
class DeviceConfig:
    kind: str = "cpu"  # or cuda
    first_gpu: int = 0
    tp_size: int = 1
    ep_size: int = 1  # the ranks form this many groups, each with its share of whole experts
    graph_sizes: tuple[int, ...] = ()  # the batch sizes to capture
    prompt_graphs: bool = True  # whether steps with prompt tokens are captured too
    overlap: bool = False  # whether a step is launched before the last one is read
    custom_all_reduce: bool = True  # whether GPU ranks may sum through symmetric memory, in place of NCCL
    nnodes: int = 1  # the hosts that the ranks are spread over, evenly and in order
    node_rank: int = 0  # which of them this is

    @property
    def local_size(self) -> int:
        """The ranks on each host."""
        return self.tp_size // self.nnodes

    @property
    def local_ranks(self) -> range:
        """Those on this host. The first has `first_gpu`."""
        first = self.node_rank * self.local_size
        return range(first, first + self.local_size)


@dataclass(frozen=True, slots=True)
class TransferConfig:
    backend: str | None = None  # nixl, libfabric or zmq; None is nixl where it is installed, else zmq
    host: str = "127.0.0.1"
    rdma_devices: tuple[str, ...] = ()
    ucx: str = "its default transports"  # the UCX settings in force, for the log
    lease_seconds: float = 30.0
    timeout: float = 20.0  # the longest that a peer may send nothing, while pages are wanted from it
    encrypted: bool = False
    names_host: bool = False  # whether a rank must tell peers its `host`, which is not that of its worker's endpoint


@dataclass(frozen=True, slots=True)
class ImageConfig:
    enabled: bool = True  # whether a checkpoint's vision tower is loaded
    processing: str = ""  # a JSON object, to merge into the image processor's settings


@dataclass(frozen=True, slots=True)
class EngineConfig:
    model: ModelSource
    role: str = COLOCATED
    tokenizer: ModelSource | None = None
    chat_template: str | None = None  # a file
    served_name: str | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"  # fp8_e4m3, or the name of the model's dtype
    context_length: int | None = None
    threads: int = 1
    device: DeviceConfig = DeviceConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    memory: MemoryConfig = MemoryConfig()
    transfer: TransferConfig = TransferConfig()
    cache_dir: str | None = None  # for measured step costs
    images: ImageConfig = ImageConfig()
    tiers: TierConfig = TierConfig()


@dataclass(frozen=True, slots=True)
class BalancerConfig:
    policy: str = "cache_aware"
    prefill_policy: str | None = None  # this and the next take the place of `policy` for one role
    decode_policy: str | None = None
    max_retries: int = 2  # how many workers may die under one request
    failover_seconds: float = 30.0  # that a response under way waits for a worker
    prefill_fallback: bool = True  # whether decode computes prompts while no prefill worker can
    local_prefill_tokens: int = 256  # the most that decode computes of a prompt that it has mostly cached
    auto_balance: bool = False  # whether it moves workers between roles
    max_waiting: int = 1024  # requests with no token yet
    request_seconds: float = 3600.0
    keep_alive_seconds: float = 620.0  # outlasts the idle timeouts of common proxies
    allowed_origins: tuple[str, ...] = ()  # for CORS
    image_hosts: tuple[str, ...] = ()  # those that images may be fetched from, each perhaps with a port
    max_held_image_bytes: int = 1 << 30  # the files of all live requests, which are kept for fail-over


@dataclass(frozen=True, slots=True)
class Security:
    api_key: str | None = field(default=None, repr=False)  # what clients send
    cluster_token: str | None = field(default=None, repr=False)  # what balancers and operators send
    certificate: str | None = None  # this and the next two are PEM files
    private_key: str | None = None
    authority: str | None = None

    @property
    def token(self) -> str | None:
        return self.cluster_token or self.api_key


def _check_nodes(nodes: int) -> None:
    if not 1 <= nodes <= MASK_BITS:
        raise ConfigError(f"--speculative-num-draft-tokens is {nodes}, but a tree mask holds 1 to {MASK_BITS} nodes")
