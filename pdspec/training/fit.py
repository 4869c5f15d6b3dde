"""Fits a head to the stored responses: each draft step learns the target's own distribution."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from pdspec.training.head import TrainableHead
from pdspec.training.responses import Response, ResponseStore

_DEPTH_DECAY = 0.8  # a deeper draft token counts only if those before it were accepted
# The learning rate rises over the first share of all updates, and falls over the last.
_WARM_UP = 0.02
_COOL_DOWN = 0.6
_CHECKPOINT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Recipe:
    epochs: int
    learning_rate: float
    batch_tokens: int
    unroll: int


class Fit:
    def __init__(
        self, head: TrainableHead, ids: Tensor, store: ResponseStore, recipe: Recipe, checkpoint: Path
    ) -> None:
        self._head = head
        self._store = store
        self._recipe = recipe
        self._checkpoint = checkpoint
        self._device = head.output.device
        self._ids = ids.to(self._device)
        matrices = [parameter for parameter in head.parameters() if parameter.ndim == 2]
        norms = [parameter for parameter in head.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)

    def run(self, lengths: dict[int, int], held_out: list[int]) -> list[float]:
        """Trains on the responses in `lengths`, from wherever the checkpoint left off. Returns the last `evaluate`."""
        epochs = range(self._recipe.epochs)
        updates = [(epoch, batch) for epoch in epochs for batch in self._batches(lengths, epoch)]
        done = self._restore()
        saved_at = time.monotonic()
        with tqdm(desc="Training", total=len(updates), initial=done, unit="update", mininterval=1) as progress:
            for update, (epoch, batch) in enumerate(updates[done:], done):
                num_tokens = sum(lengths[index] for index in batch)
                loss = self._update(batch, num_tokens, (update + 0.5) / len(updates))
                progress.set_postfix(epoch=epoch + 1, loss=f"{loss:.2f}", refresh=False)
                progress.update()
                last = update + 1 == len(updates)
                epoch_ends = last or updates[update + 1][0] != epoch
                if epoch_ends or time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                    self._save(update + 1)
                    saved_at = time.monotonic()
                if epoch_ends and not last:
                    progress.write(f"Epoch {epoch + 1}: {describe_acceptance(self.evaluate(held_out))}")
        return self.evaluate(held_out)

    @torch.no_grad()
    def evaluate(self, indices: list[int]) -> list[float]:
        """For each depth, how often the likeliest draft token is the response's, where all before it were."""
        tried = [0] * self._recipe.unroll
        accepted = [0] * self._recipe.unroll
        for response in map(self._read, indices):
            alive = torch.ones(len(response.hidden), dtype=torch.bool, device=self._device)  # [roots]
            for step, logits in enumerate(self._head.unroll(response, self._recipe.unroll)):
                alive = alive[: len(logits)]
                tried[step] += int(alive.sum())
                draft_tokens = self._ids[logits.argmax(1)]
                alive = alive & (draft_tokens == response.tokens[-len(logits) :])
                accepted[step] += int(alive.sum())
        return [hits / max(total, 1) for hits, total in zip(accepted, tried, strict=True)]

    def _batches(self, lengths: dict[int, int], epoch: int) -> Iterator[list[int]]:
        batch = []
        tokens = 0
        for index in random.Random(epoch).sample(sorted(lengths), len(lengths)):
            batch.append(index)
            tokens += lengths[index]
            if tokens >= self._recipe.batch_tokens:
                yield batch
                batch = []
                tokens = 0
        if batch:
            yield batch

    def _update(self, batch: list[int], tokens: int, progress: float) -> float:
        """One response at a time, so that memory follows the longest response and not the batch."""
        total = 0.0
        for response in map(self._read, batch):
            teacher = (response.hidden.float() @ self._head.output.T).softmax(1)  # [roots, draft vocabulary]
            losses = []
            for step, logits in enumerate(self._head.unroll(response, self._recipe.unroll)):
                loss = functional.cross_entropy(logits, teacher[step:], reduction="sum")
                losses.append(_DEPTH_DECAY**step * loss / tokens)
            torch.stack(losses).sum().backward()
            total += losses[0].item()
        schedule = min(progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN)
        for group in self._optimizer.param_groups:
            group["lr"] = self._recipe.learning_rate * schedule
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def _read(self, index: int) -> Response:
        return Response(*(tensor.to(self._device) for tensor in self._store.read(index)))

    def _save(self, updates: int) -> None:
        partial = self._checkpoint.with_suffix(".partial")
        state = {
            "updates": updates,
            "head": self._head.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }
        torch.save(state, partial)
        partial.replace(self._checkpoint)

    def _restore(self) -> int:
        if not self._checkpoint.exists():
            return 0
        state = torch.load(self._checkpoint, map_location=self._device, weights_only=True)
        self._head.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
        return int(state["updates"])


def describe_acceptance(by_depth: list[float]) -> str:
    return "held-out acceptance by depth " + ", ".join(f"{rate:.0%}" for rate in by_depth)
