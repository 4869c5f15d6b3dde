"""What --tool-call-parser and --reasoning-parser change in the text assets that a worker gives the balancer."""

import json
from dataclasses import replace

from pdspec.core.errors import ConfigError
from pdspec.core.worker import TextAssets
from pdspec.text.thoughts import GRANITE_3_2, GRANITE_3_3, choose_thought_format
from pdspec.text.tools.registry import FORMATS, choose_format

# As SGLang and vLLM spell them.
_CHANNEL_PARSERS = ("gpt-oss", "openai_gptoss")
_GRANITE_PARSER = "granite"
# Those that say more than that a thought stands between <think> and </think>.
OTHER_REASONING_PARSERS = (*_CHANNEL_PARSERS, _GRANITE_PARSER)


def with_parsers(text: TextAssets, tool_call_parser: str | None, reasoning_parser: str | None) -> TextAssets:
    name = ""
    if tool_call_parser and tool_call_parser != "auto":
        name = FORMATS[tool_call_parser].name
    asks_for_channels = reasoning_parser in _CHANNEL_PARSERS
    has_channels = asks_for_channels or choose_format("", text.chat_template).channels
    if has_channels and name and not FORMATS[name].channels:
        raise ConfigError(
            f"--tool-call-parser {tool_call_parser} cannot read gpt-oss's channels, "
            "which hold both its thoughts and its calls; leave the flag out"
        )
    if asks_for_channels:
        name = "gpt-oss"
    if reasoning_parser == _GRANITE_PARSER:
        _check_granite(text.chat_template)
    return _with_stop_tokens(replace(text, tool_format=name))


def _check_granite(template: str) -> None:
    """Granite thinks only where its template tells it how."""
    if choose_thought_format(template) not in (GRANITE_3_2, GRANITE_3_3):
        raise ConfigError(
            f"--reasoning-parser {_GRANITE_PARSER} is for Granite 3.2 and 3.3, "
            "but the chat template asks for the thoughts of neither; leave the flag out"
        )


def _with_stop_tokens(text: TextAssets) -> TextAssets:
    """A checkpoint may list only the token that ends an answer. The model would then write a call's result itself."""
    markers = choose_format(text.tool_format, text.chat_template).stop_markers
    if not markers:
        return text
    added_tokens = json.loads(text.tokenizer_json)["added_tokens"]
    ids = {token["id"] for token in added_tokens if token["content"] in markers}
    return replace(text, eos_token_ids=tuple(sorted({*text.eos_token_ids, *ids})))
