"""Llama 3: a JSON object, after <|python_tag|> or at the very start of the response."""

import json
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.rules import Rules


class Llama3(ToolFormat):
    name = "llama3"
    opener = "<|python_tag|>"
    arguments_key = "parameters"
    bare_calls = True
    template_sign = "<|start_header_id|>"
    priority = -1  # models tuned for other formats keep Llama's headers

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        return rules.json_call(tools, self.arguments_key)

    def write_call(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)


FORMAT = Llama3()
