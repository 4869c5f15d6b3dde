"""Fits a draft to the stored responses: each draft step learns the target's own distribution."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from pdspec.training.responses import Response, ResponseStore
from pdspec.training.trainable import TrainableDraft

_DEPTH_DECAY = 0.8  # a deeper draft token counts only if those before it were accepted
# The learning rate rises over the first share of all updates, and falls over the last.
_WARM_UP = 0.02
_COOL_DOWN = 0.6
_CHECKPOINT_SECONDS = 30
_LEAST_BF16_SIZE = 256  # a narrower draft loses more to the conversions than its products gain


@dataclass(frozen=True, slots=True)
class Recipe:
    epochs: int
    learning_rate: float
    batch_tokens: int
    unroll: int


class Fit:
    def __init__(self, draft: TrainableDraft, store: ResponseStore, recipe: Recipe, checkpoint: Path) -> None:
        self._draft = draft
        self._store = store
        self._recipe = recipe
        self._checkpoint = checkpoint
        self._device = draft.output.device
        self._ids = draft.setup.ids.to(self._device)
        self._in_bf16 = draft.config.hidden_size >= _LEAST_BF16_SIZE and _has_bf16_products(self._device)
        matrices = [parameter for parameter in draft.parameters() if parameter.ndim == 2]
        norms = [parameter for parameter in draft.parameters() if parameter.ndim == 1]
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
                loss = self._update(batch, num_tokens, update, len(updates))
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
            with self._precision():
                unrolled = self._draft.unroll(response)
            alive = torch.ones(len(response.hidden), dtype=torch.bool, device=self._device)  # [roots]
            for step, logits in enumerate(unrolled.logits):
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

    def _update(self, batch: list[int], tokens: int, update: int, updates: int) -> float:
        """One response at a time, so that memory follows the longest response and not the batch."""
        generator = torch.Generator().manual_seed(update)  # so that a resumed run draws the same roots
        total = 0.0
        for response in map(self._read, batch):
            share = len(response.hidden) / tokens
            losses = self._losses(response, generator)
            weighted = [share * _DEPTH_DECAY**step * loss for step, loss in enumerate(losses)]
            torch.stack(weighted).sum().backward()
            total += share * losses[0].item()
        progress = (update + 0.5) / updates
        schedule = min(progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN)
        for group in self._optimizer.param_groups:
            group["lr"] = self._recipe.learning_rate * schedule
        torch.nn.utils.clip_grad_norm_(self._draft.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def _losses(self, response: Response, generator: torch.Generator) -> list[Tensor]:
        """For each depth, the mean over the roots."""
        with self._precision():
            roots, by_depth, confidences = self._draft.unroll(response, generator)
            teacher_logits = response.hidden.float() @ self._draft.output.T
        teacher = teacher_logits.float().softmax(1)  # [response tokens, draft vocabulary]
        losses = []
        for step, logits in enumerate(by_depth):
            wanted = teacher[roots[: len(logits)] + step]
            logprobs = logits.float().log_softmax(1)
            loss = -(wanted * logprobs).sum()
            if confidences:
                # How often the target would accept a sample of the draft, as DSpark's makers define it.
                overlap = torch.minimum(logprobs.detach().exp(), wanted).sum(1)
                loss += functional.binary_cross_entropy_with_logits(confidences[step].float(), overlap, reduction="sum")
            losses.append(loss / len(roots))
        return losses

    def _precision(self) -> torch.autocast:
        """The weights and the optimiser's state stay in float32."""
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16)

    def _read(self, index: int) -> Response:
        return Response(*(tensor.to(self._device) for tensor in self._store.read(index)))

    def _save(self, updates: int) -> None:
        partial = self._checkpoint.with_suffix(".partial")
        state = {
            "updates": updates,
            "head": self._draft.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }
        torch.save(state, partial)
        partial.replace(self._checkpoint)

    def _restore(self) -> int:
        if not self._checkpoint.exists():
            return 0
        state = torch.load(self._checkpoint, map_location=self._device, weights_only=True)
        self._draft.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
        return int(state["updates"])


def _has_bf16_products(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    from pdspec import _kernels  # a GPU host need not have the C++ build

    return "avx512_bf16" in _kernels.Cpu.instruction_sets()


def describe_acceptance(by_depth: list[float]) -> str:
    return "held-out acceptance by depth " + ", ".join(f"{rate:.0%}" for rate in by_depth)
