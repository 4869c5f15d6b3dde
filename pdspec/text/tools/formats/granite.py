"""Granite 3: <|tool_call|>, and then a JSON list of calls."""

import json
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Call, Tool
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.rules import Rules


class Granite(ToolFormat):
    name = "granite"
    opener = "<|tool_call|>"
    other_openers = ("<tool_call>",)  # Granite 3.1 spells this out, although its template asks for the token
    template_sign = opener

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        return rules.json_list(rules.json_call(tools), parallel)

    def write_call(self, name: str, arguments: Any) -> str:
        return self.write_calls([Call("", name, arguments)])

    def write_calls(self, calls: Sequence[Call]) -> str:
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return self.opener + json.dumps(listed, ensure_ascii=False)


FORMAT = Granite()
