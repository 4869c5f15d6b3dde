import enum
from collections.abc import Sequence

class DType(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2

class Gate(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Op: ...

class Program:
    def __init__(self, ops: Sequence[Op], /) -> None: ...

class Packed:
    def __init__(self, data: int, bias: int, outputs: int, inputs: int, dtype: DType, gate: Gate, /) -> None: ...

class LayerKv:
    def __init__(
        self, data: int, dtype: DType, page_stride: int, head_stride: int, heads: int, page_size: int, head_dim: int, /
    ) -> None: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @staticmethod
    def instruction_sets() -> list[str]: ...
    @property
    def lanes(self) -> int: ...
    @property
    def tasks_run(self) -> int: ...
    def packed_size(self, outputs: int, inputs: int, dtype: DType, gate: Gate, /) -> int: ...
    def pack(self, matrix: int, up: int, weight: Packed, /) -> None: ...
    def run(self, op: Op, num_tokens: int, /) -> None: ...
    def replay(self, program: Program, num_tokens: int, /) -> None: ...

def embed(weight: Packed, tokens: int, out: int, /) -> Op: ...
def linear(x: int, weight: Packed, out: int, /) -> Op: ...
def norm(x: int, residual: int, weight: int, out: int, size: int, eps: float, /) -> Op: ...
def place(x: int, out: int, size: int, out_stride: int, add: bool, /) -> Op: ...
def scale(x: int, size: int, factor: float, /) -> Op: ...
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
