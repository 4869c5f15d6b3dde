"""Runs a tower on several CPU threads, with the same bits for any number of them.

PyTorch's own threads share out a sum by how many they are. Here each piece of work has a fixed size, and runs on one.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ATTENTION = "pdspec_by_head"  # as transformers is told of it

_ROWS = 512  # of a product. Fewer would spend more of their time on packing the weights
_FEW_PATCHES = 256  # attention over a window of so few is not worth sharing out


class TowerThreads:
    def __init__(self, tower: nn.Module, threads: int) -> None:
        import transformers

        transformers.AttentionInterface.register(ATTENTION, _attention)
        self._pieces = one_thread_each(threads, "tower")
        self._tiles = one_thread_each(threads, "tile")
        self._share_out(tower)

    def by_tile(self, function: Callable[[Tensor], Tensor], tiles: Tensor) -> Tensor:
        return torch.cat(list(self._tiles.map(function, tiles.split(1))))

    def close(self) -> None:
        self._tiles.shutdown(wait=False, cancel_futures=True)
        self._pieces.shutdown(wait=False, cancel_futures=True)

    def _share_out(self, parent: nn.Module) -> None:
        for name, module in parent.named_children():
            if name == "mlp" or isinstance(module, nn.Linear):
                module.forward = partial(self._by_rows, module.forward)
                continue
            if hasattr(module, "is_causal"):  # attention
                vars(module)["threads"] = self._pieces
            self._share_out(module)

    def _by_rows(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        blocks = self._pieces.map(forward, x.flatten(0, -2).split(_ROWS))
        return torch.cat(list(blocks)).view(*x.shape[:-1], -1)


def one_thread_each(threads: int, name: str) -> ThreadPoolExecutor:
    """Threads whose PyTorch operations start no others."""
    return ThreadPoolExecutor(threads, name, initializer=torch.set_num_threads, initargs=(1,))


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, scaling: float, **unused: object
) -> tuple[Tensor, None]:
    """From [1, heads, patches, head_dim] to [1, patches, heads, head_dim]. Nothing is padded, so nothing is masked."""
    attend = partial(functional.scaled_dot_product_attention, scale=scaling)
    if q.shape[2] <= _FEW_PATCHES:
        return attend(q, k, v).transpose(1, 2), None
    heads = module.threads.map(attend, q.split(1, 1), k.split(1, 1), v.split(1, 1))
    return torch.cat([head.transpose(1, 2) for head in heads], 2), None
