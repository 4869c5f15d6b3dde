"""Brings the features of a step's images to every rank's device. Only rank 0 has the tower."""

from typing import NamedTuple

import numpy as np
import torch

from pdspec.core.step import SchedulerOutput
from pdspec.device.batch import ImageTokens
from pdspec.device.copies import upload
from pdspec.kernels.interface import Kernels


class StepImages(NamedTuple):
    """Both are by the tokens of the target's forward pass."""

    own: ImageTokens
    following: ImageTokens  # at the token before each placeholder, which is where a draft head reads it


class ImageUploader:
    def __init__(self, feature_size: int, dtype: torch.dtype, kernels: Kernels) -> None:
        self._feature_size = feature_size
        self._dtype = dtype
        self._kernels = kernels

    def __call__(self, scheduler_output: SchedulerOutput) -> StepImages:
        device = self._kernels.device
        runs = scheduler_output.images
        entries = scheduler_output.entries
        counts = entries.num_scheduled_tokens + entries.num_draft_tokens
        owners = np.concatenate([np.full(len(run.offsets), run.entry) for run in runs])
        offsets = np.concatenate([run.offsets for run in runs])
        indices = (counts.cumsum() - counts)[owners] + offsets

        features = torch.empty(len(offsets), self._feature_size, dtype=self._dtype, pin_memory=device.type == "cuda")
        if parts := [run.features for run in runs if run.features is not None]:
            torch.cat(parts, out=features)
        features = self._kernels.group.broadcast(features.to(device, non_blocking=True))

        own = np.flatnonzero(offsets < counts[owners])
        following = np.flatnonzero(offsets > 0)
        return StepImages(
            ImageTokens(upload(indices[own], device), features[upload(own, device)]),
            ImageTokens(upload(indices[following] - 1, device), features[upload(following, device)]),
        )
