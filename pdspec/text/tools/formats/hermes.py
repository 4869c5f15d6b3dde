"""Hermes and Qwen: each call is a JSON object between <tool_call> and </tool_call>."""

from pdspec.text.tools.base import CallSymbols, ToolFormat


class Hermes(ToolFormat):
    name = "hermes"
    aliases = ("qwen", "qwen25")
    opener = "<tool_call>"
    closer = "</tool_call>"
    template_sign = opener
    priority = 1

    def strict_rule(self, symbols: CallSymbols, parallel: bool) -> str:
        body = rf'"\n" {symbols.call} "\n" {symbols.closer}'
        more = rf'("\n" {symbols.opener} {body})*' if parallel else ""
        return f"{symbols.text} | {symbols.text_then_opener} {body} {more}"


FORMAT = Hermes()
