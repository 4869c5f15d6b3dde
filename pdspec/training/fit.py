"""Fits a head to the stored answers: each draft step learns the target's own distribution."""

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
from pdspec.training.responses import Answer, AnswerStore

_DEPTH_DECAY = 0.8  # a deeper guess counts only if those before it were right
_WARM_UP, _COOL_DOWN = 0.02, 0.6  # shares of all updates
_CHECKPOINT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Recipe:
    epochs: int
    learning_rate: float
    batch_tokens: int
    unroll: int


class Fit:
    def __init__(self, head: TrainableHead, ids: Tensor, store: AnswerStore, recipe: Recipe, checkpoint: Path) -> None:
        self._head, self._store, self._recipe, self._checkpoint = head, store, recipe, checkpoint
        self._device = head.output.device
        self._ids = ids.to(self._device)
        groups = [
            {"params": [p for p in head.parameters() if p.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((2, 0.1), (1, 0.0))
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)

    def run(self, lengths: dict[int, int], held_out: list[int]) -> list[float]:
        """Trains on the answers in `lengths`, from wherever the checkpoint left off. Returns the last `evaluate`."""
        updates = [(epoch, batch) for epoch in range(self._recipe.epochs) for batch in self._batches(lengths, epoch)]
        done, saved = self._restore(), time.monotonic()
        with tqdm(desc="Training", total=len(updates), initial=done, unit="update", mininterval=1) as progress:
            for update, (epoch, batch) in enumerate(updates[done:], done):
                loss = self._update(batch, sum(lengths[index] for index in batch), (update + 0.5) / len(updates))
                progress.set_postfix(epoch=epoch + 1, loss=f"{loss:.2f}", refresh=False)
                progress.update()
                last = update + 1 == len(updates)
                epoch_ends = last or updates[update + 1][0] != epoch
                if epoch_ends or time.monotonic() - saved > _CHECKPOINT_SECONDS:
                    self._save(update + 1)
                    saved = time.monotonic()
                if epoch_ends and not last:
                    progress.write(f"Epoch {epoch + 1}: {describe_acceptance(self.evaluate(held_out))}")
        return self.evaluate(held_out)

    @torch.no_grad()
    def evaluate(self, indices: list[int]) -> list[float]:
        """For each depth, how often the best guess is the answer's token, where all before it were."""
        tried, right = [0] * self._recipe.unroll, [0] * self._recipe.unroll
        for answer in map(self._read, indices):
            alive = torch.ones(len(answer.hidden), dtype=torch.bool, device=self._device)
            for step, logits in enumerate(self._head.unroll(answer, self._recipe.unroll)):
                alive = alive[: len(logits)]
                tried[step] += int(alive.sum())
                alive = alive & (self._ids[logits.argmax(1)] == answer.tokens[-len(logits) :])
                right[step] += int(alive.sum())
        return [hits / max(total, 1) for hits, total in zip(right, tried, strict=True)]

    def _batches(self, lengths: dict[int, int], epoch: int) -> Iterator[list[int]]:
        batch, tokens = [], 0
        for index in random.Random(epoch).sample(sorted(lengths), len(lengths)):
            batch.append(index)
            tokens += lengths[index]
            if tokens >= self._recipe.batch_tokens:
                yield batch
                batch, tokens = [], 0
        if batch:
            yield batch

    def _update(self, batch: list[int], tokens: int, progress: float) -> float:
        """One answer at a time, so that memory follows the longest answer and not the batch."""
        total = 0.0
        for answer in map(self._read, batch):
            teacher = (answer.hidden.float() @ self._head.output.T).softmax(1)
            losses = [
                _DEPTH_DECAY**step * functional.cross_entropy(logits, teacher[step:], reduction="sum") / tokens
                for step, logits in enumerate(self._head.unroll(answer, self._recipe.unroll))
            ]
            torch.stack(losses).sum().backward()
            total += losses[0].item()
        for group in self._optimizer.param_groups:
            group["lr"] = self._recipe.learning_rate * min(progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN)
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def _read(self, index: int) -> Answer:
        return Answer(*(tensor.to(self._device) for tensor in self._store.read(index)))

    def _save(self, updates: int) -> None:
        partial = self._checkpoint.with_suffix(".partial")
        torch.save(
            {"updates": updates, "head": self._head.state_dict(), "optimizer": self._optimizer.state_dict()}, partial
        )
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
