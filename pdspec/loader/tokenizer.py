"""Gathers a model's tokenizer, chat template and generation defaults for the balancer.

transformers reads the files, in whichever form they were published. The result is one tokenizer JSON and one template,
so that the balancer needs neither transformers nor the files.
"""

import codecs
import json
import tempfile
from pathlib import Path
from typing import Any

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.worker import TextAssets
from pdspec.loader import hub, tiktoken_model

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NO_DEFAULT_TEMPLATE = "{{ raise_exception('the model has a template only for requests with tools') }}"


def load_text_assets(
    model: ModelSource, tokenizer: ModelSource, template_file: str | None, image_placeholder: str = ""
) -> TextAssets:
    folder = check_text_files(tokenizer, template_file)
    loaded = _load_tokenizer(folder)
    if hub.read_json(folder / "tokenizer_config.json", required=False).get("add_bos_token"):
        _start_with_bos(loaded)
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    template = (
        read_template(Path(template_file)) if template_file else _own_template(loaded, folder, bool(image_placeholder))
    )

    config = hub.read_config(model)
    generation = hub.read_json(hub.fetch(model, hub.CONFIG_FILES) / "generation_config.json", required=False)
    eos_token_ids = set(_as_list(loaded.eos_token_id))
    for settings in (generation, config, config.get("text_config") or {}):
        eos_token_ids.update(_as_list(settings.get("eos_token_id")))
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}

    return TextAssets(
        tokenizer_json=backend.to_str(),
        chat_template=template,
        special_tokens_json=json.dumps(loaded.special_tokens_map, sort_keys=True),
        eos_token_ids=tuple(sorted(eos_token_ids)),
        sampling_defaults_json=json.dumps(defaults),
        image_placeholder=image_placeholder,
    )


def check_text_files(tokenizer: ModelSource, template_file: str | None) -> Path:
    """Fetches the tokenizer's folder, and refuses what can be refused without importing transformers."""
    folder = hub.fetch(tokenizer, hub.TEXT_FILES)
    if _has_only_tiktoken(folder):
        tiktoken_model.check_known(folder)
    elif not _has_vocabulary(folder):
        hub.refuse_other_formats(tokenizer)
        raise ConfigError(f"{folder} has no tokenizer.json; name a model that has one with --tokenizer-path")
    for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
        hub.read_json(folder / name, required=False)  # transformers' error would not say which file is malformed
    if template_file:
        read_template(Path(template_file))
    return folder


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def _has_only_tiktoken(folder: Path) -> bool:
    return (folder / tiktoken_model.FILE).exists() and not _has_vocabulary(folder)


def _load_tokenizer(folder: Path) -> Any:
    import transformers  # takes about a second

    # For many models AutoTokenizer keeps only the vocabulary of a tokenizer.json, and builds the rest by rules that
    # change between its releases. TokenizersBackend takes the file as it is, and adds what the other files declare.
    reader: Any
    patterns: tuple[str, ...] = hub.TEXT_FILES
    if (folder / "tokenizer.json").exists() or _has_only_tiktoken(folder):
        reader = transformers.TokenizersBackend
    else:
        reader = transformers.AutoTokenizer
        patterns += ("config.json",)

    # transformers cannot read a file with a byte order mark, and treats some paths specially, so it is given copies.
    with tempfile.TemporaryDirectory() as copies:
        try:
            _copy_without_bom(folder, patterns, Path(copies))
            if _has_only_tiktoken(folder):
                Path(copies, "tokenizer.json").write_text(tiktoken_model.to_tokenizer_json(folder), encoding="utf-8")
            loaded = reader.from_pretrained(copies, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # transformers and tokenizers raise many unrelated types
            reason = " ".join(str(error).replace(copies, str(folder)).split())
            raise ConfigError(f"cannot load the tokenizer in {folder}: {reason}") from error
    if not isinstance(loaded, transformers.TokenizersBackend):
        raise ConfigError(
            f"the tokenizer in {folder} is a {type(loaded).__name__}, which has no tokenizer.json form; "
            "name a model that has one with --tokenizer-path"
        )
    return loaded


def _copy_without_bom(folder: Path, patterns: tuple[str, ...], destination: Path) -> None:
    for pattern in patterns:
        for path in filter(Path.is_file, folder.glob(pattern)):
            copy = destination / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))


def _start_with_bos(tokenizer: Any) -> None:
    """transformers 5 disregards add_bos_token beside a tokenizer.json, but such models were trained with a BOS."""
    added = tokenizer.encode("")
    if tokenizer.bos_token is None or tokenizer.bos_token_id in added:
        return
    # Each of these rebuilds the post-processor from both settings.
    tokenizer.add_eos_token = tokenizer.eos_token_id in added
    tokenizer.add_bos_token = True


def _own_template(tokenizer: Any, folder: Path, takes_images: bool) -> str:
    """The model's chat template, or an empty string."""
    templates = tokenizer.chat_template
    processor_file = folder / "chat_template.json"  # where multimodal models keep it, often beside one for text alone
    if processor_file.exists() and (takes_images or not templates):
        return read_template(processor_file)
    if not templates:
        return ""
    if isinstance(templates, str):
        return templates
    if "tool_use" in templates:
        return _choose_by_tools(templates["tool_use"], templates.get("default", _NO_DEFAULT_TEMPLATE))
    return str(templates.get("default", ""))


def _choose_by_tools(with_tools: str, without_tools: str) -> str:
    """One template that renders exactly as one of two does, choosing as transformers would.

    Jinja drops a template's last newline, and the newline after a tag. A `+` keeps the spaces before a tag.
    """
    branches = [
        "{% if tools is defined and tools is not none %}\n",
        with_tools.removesuffix("\n"),
        "{%+ else %}\n",
        without_tools.removesuffix("\n"),
        "{%+ endif %}",
    ]
    return "".join(branches)


def read_template(path: Path) -> str:
    if path.suffix == ".json":
        template = hub.read_json(path).get("chat_template")
        if not isinstance(template, str):
            raise ConfigError(f"{path} has no chat_template string")
        return template
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the chat template (--chat-template takes a Jinja file): {error}") from error


def _as_list(value: int | list[int] | None) -> list[int]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
