"""Reads --speculative-token-map: the target's tokens that a draft with a reduced vocabulary may propose."""

import json
from pathlib import Path

import torch
from torch import Tensor

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader import hub
from pdspec.loader.checkpoint import load_pickle


def read_token_map(path: str, draft: ModelSource) -> Tensor:
    """A list of ids, as JSON or saved by torch: a file, or OWNER/REPOSITORY/FILE on the hub."""
    file = Path(path).expanduser()
    if not file.exists() and path.count("/") == 2 and not path.startswith((".", "/", "~")):
        repository, name = path.rsplit("/", 1)
        file = hub.fetch(ModelSource(repository, None, draft.download_dir), (name,)) / name
    try:
        content = json.loads(file.read_bytes()) if file.suffix == ".json" else load_pickle(file)
        ids = torch.as_tensor(content)
    except (ConfigError, OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"--speculative-token-map {path}: {error}") from error
    if ids.ndim != 1 or not len(ids) or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ConfigError(f"--speculative-token-map {path} must hold one list of token ids")
    return ids.long().contiguous()
