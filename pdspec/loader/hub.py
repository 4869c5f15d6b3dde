"""Finds a model's files, in a folder or on the Hugging Face hub. Does not import torch."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError

CONFIG_FILES = ("config.json", "generation_config.json")
TEXT_FILES = ("tokenizer*", "special_tokens_map.json", "chat_template.*", "vocab.json", "merges.txt")
_SAFETENSORS_FILES = ("model*.safetensors", "model.safetensors.index.json")
PICKLE_FILE = "pytorch_model.bin"


def read_config(source: ModelSource) -> dict[str, Any]:
    return read_json(fetch(source, CONFIG_FILES) / "config.json")


def fetch_weights(source: ModelSource) -> Path:
    folder = fetch(source, _SAFETENSORS_FILES)
    return folder if any(folder.glob(_SAFETENSORS_FILES[0])) else fetch(source, (PICKLE_FILE,))


def fetch(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    """The folder that holds the model's files of these patterns, downloading those that are missing."""
    folder = Path(source.path).expanduser()
    if folder.is_dir():
        return folder
    if source.path.startswith((".", "/", "~")):
        raise ConfigError(f"the model folder {source.path} does not exist")
    return _download(source, patterns)


@functools.cache
def _download(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if patterns in (CONFIG_FILES, TEXT_FILES) else contextlib.nullcontext():
            path = huggingface_hub.snapshot_download(
                source.path, revision=_commit(source), cache_dir=source.download_dir, allow_patterns=list(patterns)
            )
    except Exception as error:  # the hub's client raises many unrelated types
        reason = " ".join(str(error).split())
        raise ConfigError(f"{source.path} is not a folder, and the hub did not provide it: {reason}") from error
    return Path(path)


@functools.cache
def _commit(source: ModelSource) -> str | None:
    """The commit that config.json comes from. The other files follow it, even if the branch moves meanwhile."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            path = hf_hub_download(source.path, "config.json", revision=source.revision, cache_dir=source.download_dir)
    except errors.EntryNotFoundError:  # a tokenizer or a token map may have a repository to itself
        return source.revision
    return Path(path).parent.name


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content
