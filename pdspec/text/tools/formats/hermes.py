"""Hermes and Qwen: each call is a JSON object between <tool_call> and </tool_call>."""

from collections.abc import Sequence

from pdspec.text.conversation import Tool
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.rules import Rules


class Hermes(ToolFormat):
    name = "hermes"
    aliases = ("qwen", "qwen25")
    opener = "<tool_call>"
    closer = "</tool_call>"
    template_sign = opener
    priority = 1

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = rf'"\n" {rules.json_call(tools)} "\n" {rules.marker(self.closer)}'
        return self.repeated(rules, call, parallel, "\n")


FORMAT = Hermes()
