"""How a tool format is found and chosen."""

import json
import re
import sys
from pathlib import Path

import pytest

from pdspec.text.tools import formats, registry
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
        ("", "{{ tools }}", "hermes"),
        ("", "<|start_header_id|>", "hermes"),
        ("mistral", "{{ tools }}<tool_call>", "mistral"),
        ("qwen25", "{{ tools }}[TOOL_CALLS]", "hermes"),
    ],
)
def test_the_flag_or_else_the_template_chooses(flag, template, expected):
    assert registry.choose_format(flag, template).name == expected


def test_the_manuals_example_is_a_format_in_one_file(tmp_path, monkeypatch):
    example = re.search(r"```python\n(class Fenced.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    imports = "from pdspec.text.tools.base import Rules, Sequence, Tool, ToolFormat\n"
    (tmp_path / "fenced.py").write_text(imports + example)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "FORMATS", registry._find_formats())
    del sys.modules[f"{formats.__name__}.fenced"]

    fenced = registry.choose_format("", "{{ tools }}<call>")
    assert fenced is registry.FORMATS["fenced"]

    server = Scripted("fenced")
    text = f"So: <call>{json.dumps({'name': 'f', 'arguments': {'x': 1}})}</call>"
    response = server.ok(CHAT.path, CHAT.body(tools=[tool("f", {"x": {"type": "integer"}}, strict=True)]), text)
    assert CHAT.read(response) == ("", "So: ", [["f", '{"x": 1}']], "tool_calls")
    assert server.allows(text) and not server.allows(text.replace("1", "true"))
