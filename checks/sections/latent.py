"""DeepSeek-V3's latent attention, as a rank of eight holds it, with 16-bit and with FP8 KV."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from checks import one_rank, timing
from checks.run import Run
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import Kernels, KvCache, Rotary
from pdspec.runner.check import Sizes, kv_inputs, latent_cases
from pdspec.runner.check.trial import Trial

_KV_DTYPES = ("auto", "fp8_e4m3")
_TOY = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "quantization_config": None,
}
_CONTEXT = 32768
_TOY_CONTEXT = 48


class _Case(NamedTuple):
    requests: int
    new: int  # the last tokens of each request are computed
    context: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.new} tokens over {self.context} keys"


_DECODES = (_Case(1, 1, _CONTEXT), _Case(32, 1, 8192), _Case(32, 4, 8192), _Case(128, 1, 2048))
_PROMPT = _Case(1, 8192, 8192)
_TOY_CASE = _Case(2, 3, _TOY_CONTEXT)


class _Layers:
    """Attention in each layer of a made-up pool. No two requests or layers share keys, so none stay in the L2 cache."""

    def __init__(self, sizes: Sizes, kernels: Kernels, case: _Case) -> None:
        trial = Trial(sizes, kernels, thorough=True)
        latent = sizes.target.latent
        assert latent
        self._kernels = kernels
        self._sizes = sizes
        self._case = case
        self._heads, _ = sizes.heads(sizes.target)
        self._latent = latent
        self.count = sizes.target.layers

        pages_each = case.context // sizes.page_size
        data = kv_inputs.empty_pages(trial, 0, case.requests * pages_each)
        data.copy_(torch.randn(data.shape, dtype=sizes.dtype, device=kernels.device))
        table = kv_inputs.page_table(trial, case.requests, len(data))
        table[:, :pages_each] = trial.permutation(len(data)).view(case.requests, -1)
        self._kv = KvCache(data, trial.on_device(table))

        norm = torch.ones(latent.kv_rank)
        rotary = Rotary(kv_inputs.rope_table(trial, latent.rope_dim), k_norm=norm, eps=1e-6)
        self._rotary = trial.on_device(rotary)
        shape = (self._heads, latent.nope_dim + latent.value_dim, latent.kv_rank)
        weight = trial.normal(*shape, scale=latent.kv_rank**-0.5, dtype=sizes.dtype)
        self._up = kernels.pack_latent(*weight.tensor_split([latent.nope_dim], 1))

        runs = [kv_inputs.Run(case.context - case.new, case.new)] * case.requests
        self._batch: ForwardBatch = trial.on_device(kv_inputs.forward_batch(trial, runs))
        self._q = trial.on_device(trial.normal(case.requests * case.new, self._heads * sizes.target.head_dim))

    def __call__(self) -> Tensor:
        scale = self._sizes.target.head_dim**-0.5
        outputs = [
            self._kernels.latent_attention(self._q, self._batch, self._rotary, self._up, self._kv, layer, scale)
            for layer in range(self.count)
        ]
        return torch.stack(outputs)

    def vary(self) -> None:
        """Other queries and contexts, in the same tensors."""
        requests, new, context = self._case
        self._q.normal_()
        contexts = torch.randint(context - new + 1, (requests, 1))
        self._batch.prefixes.copy_((contexts + torch.arange(new)).flatten())

    @property
    def bytes_each(self) -> int:
        return self._kv.layer(0).nbytes

    @property
    def operations_each(self) -> float:
        """Of the absorbed form's scores and sums."""
        requests, new, context = self._case
        pairs = requests * new * (context - (new - 1) / 2)
        return 2 * pairs * self._heads * (2 * self._latent.kv_rank + self._latent.rope_dim)


def check(run: Run) -> None:
    torch.manual_seed(0)
    kernels = one_rank.triton_kernels(run)
    for name, sizes in _formats(run, kernels):
        trial = Trial(sizes, kernels, thorough=not run.rehearsal)
        for case, error in (*latent_cases.store_latent(trial), *latent_cases.latent_attention(trial)):
            run.expect(error <= 1, f"{name}: {case}: {error:.2g} times the tolerance")
        for shape in [_TOY_CASE] if run.rehearsal else _DECODES:
            layers = _Layers(sizes, one_rank.graph_kernels(run), shape)
            claim = f"{name}: a graph of {shape} gives the eager bits for other queries and contexts"
            run.expect(_replays_exactly(run, layers), claim)


def _replays_exactly(run: Run, layers: _Layers) -> bool:
    replay = one_rank.record(run, layers)
    for _ in range(4):
        layers.vary()
        if not torch.equal(replay(), layers()):
            return False
    return True


def check_speed(run: Run) -> None:
    """The up projections are included. A rehearsal's figures mean nothing."""
    torch.manual_seed(0)
    kernels = one_rank.graph_kernels(run)
    bandwidth = timing.bandwidth(kernels.device)
    for name, sizes in _formats(run, kernels):
        for case in [_TOY_CASE] if run.rehearsal else [*_DECODES, _PROMPT]:
            layers = _Layers(sizes, kernels, case)
            replay = one_rank.record(run, layers)
            run.expect(bool(replay().isfinite().all()), f"{name}: {case} gives finite results")
            seconds = timing.seconds(replay, kernels.device, 1 if run.rehearsal else 15) / layers.count
            run.figure(f"{name}, {case}", 1e6 * seconds, "us a layer")
            run.figure(f"{name}, {case}, share of bandwidth", 100 * layers.bytes_each / seconds / bandwidth, "%")
            run.figure(f"{name}, {case}, arithmetic", layers.operations_each / seconds / 1e12, "TFLOP/s")


def _formats(run: Run, kernels: Kernels) -> Iterator[tuple[str, Sizes]]:
    context = _TOY_CONTEXT if run.rehearsal else _CONTEXT
    for kv_dtype in _KV_DTYPES:
        config = one_rank.config(run, "DeepSeek-V3", _TOY, kv_cache_dtype=kv_dtype, context_length=context)
        yield f"--kv-cache-dtype {kv_dtype}", Sizes.read(config, kernels)
