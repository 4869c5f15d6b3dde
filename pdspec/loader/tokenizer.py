"""Gathers a model's tokenizer, chat template and generation defaults for the balancer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.worker import TextAssets
from pdspec.loader import hub


def load_text_assets(model: ModelSource, tokenizer: ModelSource, template_file: str | None) -> TextAssets:
    folder, model_folder = hub.fetch(tokenizer, hub.TEXT_FILES), hub.fetch(model, hub.CONFIG_FILES)
    settings = hub.read_json(folder / "special_tokens_map.json", required=False)
    settings |= hub.read_json(folder / "tokenizer_config.json", required=False)
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    backend = _load_tokenizer(folder)
    generation = hub.read_json(model_folder / "generation_config.json", required=False)
    eos = {
        *_as_list(generation.get("eos_token_id")),
        *_as_list(hub.read_json(model_folder / "config.json").get("eos_token_id")),
        *_as_list(backend.token_to_id(special.get("eos_token", ""))),
    }
    defaults = {key: generation.get(key) for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
    return TextAssets(
        tokenizer_json=backend.to_str(),
        chat_template=_read_template(Path(template_file)) if template_file else _own_template(folder, settings),
        special_tokens_json=json.dumps(special, sort_keys=True),
        eos_token_ids=tuple(sorted(eos)),
        sampling_defaults_json=json.dumps({key: value for key, value in defaults.items() if value is not None}),
    )


def _load_tokenizer(folder: Path) -> Tokenizer:
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ConfigError(f"{folder} has no tokenizer.json; name a model that has one with --tokenizer-path")
    try:
        if (folder / "tokenizer.json").exists():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer  # slow to import, and needed only to convert the older formats

            tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exception
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _own_template(folder: Path, settings: dict[str, Any]) -> str:
    for name in ("chat_template.jinja", "chat_template.json"):
        if (folder / name).exists():
            return _read_template(folder / name)
    template = settings.get("chat_template") or ""
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), "")
    return str(template)


def _read_template(path: Path) -> str:
    if path.suffix == ".json":
        if not isinstance(template := hub.read_json(path).get("chat_template"), str):
            raise ConfigError(f"{path} has no chat_template string")
        return template
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the chat template (--chat-template takes a Jinja file): {error}") from error


def _as_list(value: int | list[int] | None) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]
