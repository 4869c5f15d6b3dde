"""How evenly each layer's router has lately spread tokens over its experts."""

import time

import numpy as np
import torch

from pdspec.device.copies import Download
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.moe import RouterLayer

_READ_SECONDS = 1.0  # between reads, while steps follow each other
_HORIZON = 8192  # tokens, over which an old count fades to 1/e


class ExpertLoads:
    """Routers count on the device. The counts are read between steps, and a busy device is never waited for."""

    def __init__(self, model: CausalLM) -> None:
        # For each decoder layer: its busiest expert's tokens, over the mean expert's. 0 while it has routed nothing.
        self.imbalance: tuple[float, ...] = ()
        self._routers = {
            index: module.router
            for index, layer in enumerate(model.model.layers)
            for module in layer.modules()
            if isinstance(module, RouterLayer)
        }
        self._layers = model.config.layers
        self._is_due = False
        self._read_at = 0.0
        self._reading: Download | None = None

    def start(self) -> None:
        """What was routed before, to check and to time the worker, does not count."""
        if self._routers:
            self._totals = self._read().wait().numpy()  # [routers, experts]
            self._recent = np.zeros(self._totals.shape)

    def after_turn(self, has_stepped: bool) -> None:
        if not self._routers:
            return
        if not has_stepped:
            if self._is_due:
                self._add(self._read())
            self._is_due = False
            self._reading = None
            return
        self._is_due = True
        if time.monotonic() - self._read_at >= _READ_SECONDS:
            if self._reading:
                self._add(self._reading)
            self._reading = self._read()

    def _read(self) -> Download:
        self._read_at = time.monotonic()
        return Download(torch.stack([router.loads for router in self._routers.values()]))

    def _add(self, reading: Download) -> None:
        totals = reading.wait().numpy()
        added = totals - self._totals
        self._totals = totals
        top_k = next(iter(self._routers.values())).routing.top_k
        num_tokens = added[0].sum() / top_k
        if not num_tokens:
            return
        self._recent = self._recent * np.exp(-num_tokens / _HORIZON) + added
        by_layer = dict(zip(self._routers, (self._recent.max(1) / self._recent.mean(1)).tolist(), strict=True))
        self.imbalance = tuple(by_layer.get(index, 0.0) for index in range(self._layers))
