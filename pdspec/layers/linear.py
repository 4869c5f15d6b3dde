"""The parts of a decoder. Under tensor parallelism each rank has some heads and some of the MLP's width."""

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig
from pdspec.kernels.interface import Kernels, KvCache, Matrix, Rotary, Rows
from pdspec.loader.checkpoint import Weights


class Loader:
    """Takes weights from a checkpoint and puts them in the kernels' form."""

    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self.weights = weights
        self.kernels = kernels
        self.rank = kernels.group.rank

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        """Whole on every rank."""
        return self.by_outputs({name: (outputs, slice(None))}, inputs, bias)

    def by_outputs(self, parts: dict[str, tuple[int, slice]], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        """The named projections stacked, given each one's number of outputs and which of them this rank has."""
        stack, biases = [], []
        for name, (outputs, own) in parts.items():
            stack.append(self.weights.take(f"{name}.weight", outputs, inputs, own=(own,)))
            if bias:
                biases.append(self.weights.take(f"{name}.bias", outputs, own=(own,)))
        weight = torch.cat(stack) if len(stack) > 1 else stack[0]
        return self.kernels.pack(weight, torch.cat(biases) if bias else None, gated)

    def by_inputs(self, name: str, outputs: int, inputs: int, own: slice, bias: bool) -> Matrix:
        """The ranks' products are summed, so only the first adds the bias."""
        weight = self.weights.take(f"{name}.weight", outputs, inputs, own=(slice(None), own))
        biases = self.weights.take(f"{name}.bias", outputs) if bias else None
        return self.kernels.pack(weight, None if self.rank.number else biases)

    def output(self, name: str, outputs: int, inputs: int) -> "Output":
        own = _columns(self.rank.padded_share(outputs))
        weight = self.weights.take(f"{name}.weight", outputs, inputs, own=(own,))
        return Output.of_share(weight, outputs, self.kernels)

    def norm(self, name: str, width: int) -> Tensor:
        return self.weights.take(f"{name}.weight", width).to(self.kernels.device, torch.float32, copy=True)


class Attention:
    def __init__(self, load: Loader, name: str, config: ModelConfig, table: Tensor, layer: int, inputs: int) -> None:
        rank, heads, dim = load.rank, config.heads, config.head_dim
        require_heads(config, rank.size)
        q = heads * dim, _columns(rank.query_heads(heads, config.kv_heads), dim)
        kv = config.kv_heads * dim, _columns(rank.kv_heads(config.kv_heads), dim)
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv = load.by_outputs(parts, inputs, config.qkv_bias)
        self._output = load.by_inputs(f"{name}.o_proj", config.width, *q, config.output_bias)
        self._rotary = Rotary(table)
        if config.qk_norm:
            q_norm, k_norm = (load.norm(f"{name}.{part}_norm", config.head_dim) for part in "qk")
            self._rotary = Rotary(table, q_norm, k_norm, config.eps)
        self._kernels, self._layer, self._window = load.kernels, layer, config.windows[layer]

    def __call__(self, x: Tensor, rows: Rows, kv: KvCache) -> Tensor:
        k = self._kernels
        q = k.rope_and_store(k.linear(x, self._qkv), rows, self._rotary, kv, self._layer)
        return k.group.sum(k.linear(k.attention(q, rows, kv, self._layer, self._window), self._output))


class Mlp:
    def __init__(self, load: Loader, name: str, config: ModelConfig) -> None:
        inner = config.mlp_width, _columns(load.rank.share(config.mlp_width))
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = load.by_outputs(parts, config.width, config.mlp_bias, gated=True)
        self._down = load.by_inputs(f"{name}.down_proj", config.width, *inner, config.mlp_bias)
        self._kernels = load.kernels

    def __call__(self, x: Tensor) -> Tensor:
        k = self._kernels
        return k.group.sum(k.linear(k.linear(x, self._gate_up), self._down))


class Output:
    """Hidden states to logits. Each rank has an equal run of the vocabulary, and all end up with all the logits."""

    def __init__(self, matrix: Matrix, outputs: int, kernels: Kernels) -> None:
        """`matrix` is this rank's run of the `outputs` tokens."""
        self.outputs = outputs
        self._matrix = matrix
        self._kernels = kernels
        self._first = matrix.outputs * kernels.group.rank.number

    @classmethod
    def of_share(cls, weight: Tensor, outputs: int, kernels: Kernels) -> "Output":
        """From this rank's rows. The last ranks may have fewer than the others, and are padded."""
        each = -(-outputs // kernels.group.rank.size)
        if len(weight) < each:
            weight = functional.pad(weight, (0, 0, 0, each - len(weight)))
        return cls(kernels.pack(weight), outputs, kernels)

    @classmethod
    def of_whole(cls, weight: Tensor, kernels: Kernels) -> "Output":
        own = _columns(kernels.group.rank.padded_share(len(weight)))
        return cls.of_share(weight[own], len(weight), kernels)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._kernels.group.gather(self._kernels.linear(hidden, self._matrix), self.outputs)

    def weights_of(self, tokens: Tensor) -> Tensor:
        rows = tokens - self._first
        held = rows.clamp(0, self._matrix.outputs - 1)
        return self._kernels.group.sum(self._kernels.embed(self._matrix, held) * (held == rows)[:, None])


def require_heads(config: ModelConfig, ranks: int) -> None:
    if not all(Rank(number, ranks).query_heads(config.heads, config.kv_heads) for number in range(ranks)):
        raise ConfigError(f"--tp-size {ranks} leaves a rank with none of a network's {config.heads} attention heads")


def _columns(share: range, each: int = 1) -> slice:
    return slice(share.start * each, share.stop * each)
