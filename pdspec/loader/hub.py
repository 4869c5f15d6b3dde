"""Finds a model's files, in a folder or on the Hugging Face hub. Does not import torch."""

import fnmatch
import functools
import json
import logging
from pathlib import Path
from typing import Any

from pdspec.core import progress
from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader.overrides import override_config

_MODELOPT_FILE = "hf_quant_config.json"
CONFIG_FILES = ("config.json", "generation_config.json", _MODELOPT_FILE)
TEXT_FILES = (
    "tokenizer*",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
# For each file type, in order of preference: the weights, and the index that lists them when they are sharded.
_WEIGHT_FILES = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model[.-]*bin", "pytorch_model.bin.index.json"),
)
_GGUF_ADVICE = "which is llama.cpp's format and is not supported; give the model's original safetensors checkpoint"


def read_config(source: ModelSource) -> dict[str, Any]:
    path = fetch(source, CONFIG_FILES) / "config.json"
    config = read_json(path, required=False)
    if "architectures" not in config:  # a GGUF repository often has a stub of a config
        refuse_other_formats(source)
    config = config or read_json(path)
    if not config.get("quantization_config") and (
        modelopt := read_json(path.with_name(_MODELOPT_FILE), required=False)
    ):
        config["quantization_config"] = modelopt | {"quant_method": "modelopt"}
    return override_config(config, json.loads(source.overrides or "{}"))


def fetch_weights(source: ModelSource) -> Path:
    """Downloads one type of weight file, as many repositories hold the same weights in both."""
    for weights, index in _WEIGHT_FILES:
        folder = fetch(source, (weights, index))
        if any(folder.glob(weights)):
            return folder
    refuse_other_formats(source)
    return folder


def has_weights(source: ModelSource) -> bool:
    """Whether some are here already. It downloads only the config."""
    read_config(source)  # refuses a GGUF model or a LoRA adapter
    folder = fetch(source, CONFIG_FILES)
    return any(any(folder.glob(weights)) for weights, _ in _WEIGHT_FILES)


def indexed_names(source: ModelSource) -> set[str]:
    """The tensors that a sharded checkpoint's index lists. It downloads only that."""
    indexes = tuple(index for _, index in _WEIGHT_FILES)
    folder = fetch(source, indexes)
    return next(filter(None, (set(_weight_map(folder / index)) for index in indexes)), set())


def weight_files(folder: Path) -> list[Path]:
    for weights, index in _WEIGHT_FILES:
        paths = {folder / name for name in _weight_map(folder / index).values()} or set(folder.glob(weights))
        if paths:
            return sorted(paths)
    raise ConfigError(f"{folder} has no model.safetensors; for random weights, give --load-format dummy")


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index, required=False).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ConfigError(f"{index}: weight_map must give a file's name for each tensor")
    return weight_map


def refuse_other_formats(source: ModelSource) -> None:
    """For a model that lacks some file: says so if the reason is that it is a GGUF model or a LoRA adapter."""
    names = _list_files(source)
    if any(fnmatch.filter(names, weights) for weights, _ in _WEIGHT_FILES):
        return
    if "adapter_config.json" in names:
        raise ConfigError(
            f"{source.path} is a LoRA adapter, not a full model, and adapters are not supported; "
            "merge it into its base model (PEFT's merge_and_unload) and give the result"
        )
    if any(map(_is_gguf, names)):
        raise ConfigError(f"{source.path} holds its weights only as GGUF, {_GGUF_ADVICE}")


def fetch(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    """The folder that holds the model's files of these patterns, downloading those that are missing."""
    folder = Path(source.path).expanduser()
    if folder.is_dir():
        return folder
    if _is_gguf(source.path):
        raise ConfigError(f"{source.path} is a GGUF file, {_GGUF_ADVICE}")
    if folder.is_file():
        raise ConfigError(f"{source.path} is a file; give the model's folder")
    if is_local(source.path):
        raise ConfigError(f"the model folder {source.path} does not exist")
    return _download(source, patterns)


def is_local(path: str) -> bool:
    """Whether it exists here, or at least cannot be a name on the hub."""
    is_path = path.startswith((".", "/", "~")) or path.count("/") > 1
    return is_path or _is_gguf(path) or Path(path).exists()


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _list_files(source: ModelSource) -> list[str]:
    """Empty if they cannot be listed, as the list only improves an error."""
    folder = Path(source.path).expanduser()
    try:
        if folder.is_dir():
            return [path.name for path in folder.iterdir()]
        import huggingface_hub

        return huggingface_hub.HfApi().list_repo_files(source.path, revision=_commit(source))
    except Exception:  # the hub's client raises many unrelated types
        return []


@functools.cache
def _download(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    import huggingface_hub

    from pdspec.loader.download_progress import PARALLEL_FILES, DownloadProgress

    counter = DownloadProgress()
    # Where the log will not show it, as in a pdspec.Engine, a large download keeps the hub's own bar.
    keeps_bar = patterns not in (CONFIG_FILES, TEXT_FILES) and not progress.log.isEnabledFor(logging.INFO)
    try:
        with progress.stage(f"Downloading {source.path}", counter.amount):
            path = huggingface_hub.snapshot_download(
                source.path,
                revision=_commit(source),
                cache_dir=source.download_dir,
                allow_patterns=list(patterns),
                max_workers=PARALLEL_FILES,
                tqdm_class=None if keeps_bar else counter.bar_class,  # type: ignore[arg-type]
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

    # This comes before any other call to the hub, whose own handler would repeat each warning outside our format.
    # A child process with no log of its own, such as another rank, then leaves the warnings to its parent.
    logging.getLogger("huggingface_hub").handlers = [logging.NullHandler()]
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
