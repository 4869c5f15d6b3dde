"""How a tool format is found and chosen."""

import json
import re
import sys
from pathlib import Path

import pytest

from pdspec.core.errors import ConfigError
from pdspec.core.worker import TextAssets
from pdspec.text.parser_flags import with_parsers
from pdspec.text.tools import formats, registry
from tests.support import templates
from tests.support.dialects import CHAT, tool
from tests.support.scripted import Scripted

MANUAL = Path(__file__).parents[2] / "docs" / "agents.md"


@pytest.mark.parametrize(
    ("flag", "template", "expected"),
    [
        ("", "{{ tools }}<|start_header_id|>", "llama3"),
        ("", "{{ tools }}<|start_header_id|>[TOOL_CALLS]", "mistral"),
        ("", "{{ tools }}<|start_header_id|>[TOOL_CALLS]<tool_call>", "hermes"),
        ("", "{{ tools }}<tool_call><function=f><parameter=x>", "qwen3_coder"),
        ("", "{{ tools }}<tool_call><arg_key>", "glm45"),
        ("", "{{ tools }}<|tool_call|>", "granite"),
        ("", "{{ tools }}<|tool_calls_section_begin|><|tool_call_begin|>", "kimi_k2"),
        ("", "{{ tools }}<｜tool▁calls▁begin｜>", "deepseekv31"),
        ("", "{{ tools }}<｜tool▁calls▁begin｜>```json", "deepseekv3"),
        ("", "{{ tools }}<|channel|>final", "gpt-oss"),
        ("", "{{ tools }}", "hermes"),
        ("", "<|start_header_id|>", "hermes"),
        ("mistral", "{{ tools }}<tool_call>", "mistral"),
        ("qwen25", "{{ tools }}[TOOL_CALLS]", "hermes"),
    ],
)
def test_the_flag_or_else_the_template_chooses(flag, template, expected):
    assert registry.choose_format(flag, template).name == expected


def test_a_template_that_lists_no_tools_chooses_only_for_a_model_with_its_tokens():
    template = "{{ m.tool_calls }}<｜tool▁calls▁begin｜>"
    assert registry.choose_format("", template, {"<｜tool▁calls▁begin｜>"}).name == "deepseekv31"
    assert registry.choose_format("", template, {"<tool_call>"}).name == "hermes"


@pytest.mark.parametrize(
    ("tool_call_parser", "reasoning_parser", "expected"),
    [
        ("auto", "qwen3", ""),
        ("deepseek_v3", "deepseek_r1", "deepseekv3"),
        ("deepseek_v31", None, "deepseekv31"),
        ("glm", "glm45", "glm45"),
        ("openai", "openai_gptoss", "gpt-oss"),
        (None, "gpt-oss", "gpt-oss"),
        ("granite", "granite", "granite"),
    ],
)
def test_parsers_are_named_as_in_sglang_and_vllm(tool_call_parser, reasoning_parser, expected):
    text = TextAssets('{"added_tokens": []}', templates.GRANITE_3_3, "{}", (0,), "{}")
    assert with_parsers(text, tool_call_parser, reasoning_parser).tool_format == expected


@pytest.mark.parametrize(
    ("template", "tool_call_parser", "reasoning_parser", "problem"),
    [
        (templates.AGENT, "hermes", "gpt-oss", "hermes cannot read gpt-oss's channels"),
        (templates.CHANNELS, "hermes", None, "hermes cannot read gpt-oss's channels"),
        (templates.AGENT, None, "granite", "Granite 3.2 and 3.3"),
    ],
)
def test_a_parser_that_cannot_be_honoured_is_refused(template, tool_call_parser, reasoning_parser, problem):
    with pytest.raises(ConfigError, match=problem):
        with_parsers(TextAssets("{}", template, "{}", (0,), "{}"), tool_call_parser, reasoning_parser)


def test_the_manuals_example_is_a_format_in_one_file(tmp_path, monkeypatch):
    example = re.search(r"```python\n(class Fenced.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    imports = "from pdspec.text.tools.base import Rules, Sequence, Tool, ToolFormat\n"
    (tmp_path / "fenced.py").write_text(imports + example)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setitem(registry.FORMATS, "fenced", registry._find_formats()["fenced"])
    del sys.modules[f"{formats.__name__}.fenced"]

    fenced = registry.choose_format("", "{{ tools }}<call>")
    assert fenced is registry.FORMATS["fenced"]

    server = Scripted("fenced")
    text = f"So: <call>{json.dumps({'name': 'f', 'arguments': {'x': 1}})}</call>"
    response = server.ok(CHAT.path, CHAT.body(tools=[tool("f", {"x": {"type": "integer"}}, strict=True)]), text)
    assert CHAT.read(response) == ("", "So: ", [["f", '{"x": 1}']], "tool_calls")
    assert server.allows(text) and not server.allows(text.replace("1", "true"))
