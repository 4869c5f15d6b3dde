import enum
from collections.abc import Sequence
from typing import overload

STREAMS: int

class DType(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    f8 = 3

class Codes(enum.Enum):
    int4 = 1
    int8 = 2
    fp4 = 3
    fp8 = 4

class Gate(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    clamped_swiglu = 3

class Op: ...

class Program:
    def __init__(self, ops: Sequence[Op], /) -> None: ...

class Quantization:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        codes: Codes,
        group_size: int,
        scales: int,
        scale_dtype: DType,
        zeros: int,
        row_scales: int,
        integer_dots: bool,
        /,
    ) -> None: ...

class Packed:
    def __init__(
        self,
        data: int,
        bias: int,
        outputs: int,
        inputs: int,
        dtype: DType,
        gate: Gate,
        quant: Quantization,
        stream_distance: int,
        /,
    ) -> None: ...

class LayerKv:
    def __init__(
        self,
        data: int,
        dtype: DType,
        page_stride: int,
        head_stride: int,
        heads: int,
        page_size: int,
        head_dim: int,
        latent_dim: int,
        /,
    ) -> None: ...

class HeadMatrices:
    def __init__(self, keys_up: Sequence[Packed], values_up: Sequence[Packed], /) -> None: ...

class ExpertList:
    def append(self, gate_up: Packed, gate_up_order: int, down: Packed, down_order: int, /) -> None: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @staticmethod
    def instruction_sets() -> list[str]: ...
    @property
    def lanes(self) -> int: ...
    @property
    def tasks_run(self) -> int: ...
    def stream_bytes(self, weight: Packed, /) -> int: ...
    def search_scales(
        self,
        matrix: int,
        dtype: DType,
        outputs: int,
        inputs: int,
        group_size: int,
        kind: Codes,
        peaks: Sequence[float],
        codes: int,
        scales: int,
        /,
    ) -> None: ...
    def pack(self, matrix: int, up: int, weight: Packed, /) -> None: ...
    def run(self, op: Op, num_tokens: int, /) -> None: ...
    def replay(self, program: Program, num_tokens: int, /) -> None: ...

def embed(weight: Packed, tokens: int, out: int, /) -> Op: ...
def linear(x: int, weight: Packed, out: int, /) -> Op: ...
def norm(x: int, residual: int, weight: int, out: int, size: int, eps: float, /) -> Op: ...
def place(x: int, out: int, size: int, out_stride: int, add: bool, /) -> Op: ...
def gather(x: int, order: int, out: int, x_size: int, size: int, /) -> Op: ...
def scale(x: int, size: int, factor: float, /) -> Op: ...
def sigmoid_gate(x: int, gate: int, size: int, /) -> Op: ...

class StateShape:
    def __init__(
        self, layers: int, key_heads: int, group: int, key_dim: int, value_dim: int, conv_size: int, nodes: int, /
    ) -> None: ...

class StateCache:
    def __init__(
        self,
        shape: StateShape,
        data: int,
        page_stride: int,
        page_floats: int,
        pages: int,
        pages_each: int,
        snapshot_pages: int,
        snapshot_pages_each: int,
        snapshot_at: int,
        tentative: int,
        /,
    ) -> None: ...

class DeltaWeights:
    def __init__(self, conv: int, decay_rate: int, dt_bias: int, norm: int, eps: float, /) -> None: ...

def delta_net(
    cache: StateCache,
    weights: DeltaWeights,
    layer: int,
    qkvz: int,
    ba: int,
    req_indices: int,
    prefixes: int,
    masks: int,
    out: int,
    /,
) -> Op: ...
def commit_states(
    cache: StateCache,
    weights: DeltaWeights,
    layers: int,
    req_indices: int,
    num_draft_tokens: int,
    roots: int,
    path: int,
    depth: int,
    width: int,
    /,
) -> Op: ...
def rope(
    qkv: int,
    table: int,
    q_norm: int,
    k_norm: int,
    eps: float,
    positions: int,
    slots: int,
    kv: LayerKv,
    q_heads: int,
    q: int,
    key_scale: float,
    value_scale: float,
    rotated: int,
    /,
) -> Op: ...
def attention(
    q: int,
    kv: LayerKv,
    page_table: int,
    table_stride: int,
    req_indices: int,
    prefixes: int,
    masks: int,
    q_heads: int,
    window: int,
    scale: float,
    out: int,
    sinks: int,
    /,
) -> Op: ...
def store_latent(
    compressed: int,
    table: int,
    norm: int,
    eps: float,
    interleaved: bool,
    positions: int,
    slots: int,
    kv: LayerKv,
    scale: float,
    /,
) -> Op: ...
def latent_attention(
    over_latents: Op, up: HeadMatrices, table: int, positions: int, interleaved: bool, cache_scale: float, /
) -> Op: ...
def route(
    logits: int,
    correction: int,
    experts: int,
    top_k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    slots: int,
    page_size: int,
    loads: int,
    chosen: int,
    weights: int,
    /,
) -> Op: ...
def experts(
    x: int,
    size: int,
    experts: ExpertList,
    first: int,
    chosen: int,
    weights: int,
    top_k: int,
    shared: int,
    shared_gate: int,
    out: int,
    /,
) -> Op: ...
def sample(
    logits: int,
    vocab: int,
    settings: int,
    seeds: int,
    positions: int,
    ids: int,
    count: int,
    tokens: int,
    logprobs: int,
    /,
) -> Op: ...
def copy_slots(
    pool: int, page_bytes: int, page_size: int, planes: int, slot_bytes: int, source: int, to: int, /
) -> Op: ...

class RequestStates:
    def __init__(
        self,
        tokens: int,
        lengths: int,
        page_table: int,
        settings: int,
        seeds: int,
        trees: Sequence[int],
        slots: int,
        pages: int,
        page_size: int,
        nodes: int,
        padding_index: int,
        /,
    ) -> None: ...

class ScheduledBatch:
    def __init__(
        self,
        req_indices: int,
        num_scheduled_tokens: int,
        num_draft_tokens: int,
        samples: int,
        masked: int,
        requests: int,
        /,
    ) -> None: ...

class Nodes:
    def __init__(self, count: int, width: int, by_node: int, settings: int, places: int, roots: int, /) -> None: ...

def lay_out(
    states: RequestStates, batch: ScheduledBatch, num_tokens: int, width: int, forward_batch: int, root_indices: int, /
) -> None: ...
def lay_out_nodes(
    states: RequestStates, batch: ScheduledBatch, root_indices: int, positions: int, out: Nodes, /
) -> None: ...
def accept(
    trees: Sequence[int], num_draft_tokens: int, samples: int, requests: int, width: int, path: int, depth: int, /
) -> None: ...
def commit(
    states: RequestStates,
    batch: ScheduledBatch,
    nodes: Nodes,
    path: int,
    depth: int,
    samples: int,
    peaks: int,
    broken: int,
    out: Sequence[int],
    /,
) -> None: ...
def lay_out_draft_extend(
    states: RequestStates,
    batch: ScheduledBatch,
    path: int,
    depth: int,
    root_indices: int,
    num_tokens: int,
    width: int,
    out: int,
    last_indices: int,
    /,
) -> None: ...
def children(
    numbers: int, beam_scores: int, logprobs: int, nodes: int, k: int, scores: int, parents: int, /
) -> None: ...
def top(scores: int, rows: int, width: int, count: int, best_scores: int, columns: int, /) -> None: ...
def follow(
    states: RequestStates,
    inputs: Sequence[int],
    requests: int,
    beam_width: int,
    k: int,
    depth: int,
    first_number: int,
    draft_slots_ahead: int,
    filters: bool,
    out: int,
    settings: int,
    /,
) -> None: ...
def build_trees(
    tokens: int,
    scores: int,
    parents: int,
    requests: int,
    width: int,
    num_draft_tokens: int,
    trees: int,
    accept_probs: int,
    /,
) -> None: ...
