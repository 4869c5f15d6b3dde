"""Mistral: [TOOL_CALLS], and then a JSON list of calls."""

import secrets

from pdspec.text.tools.base import CallSymbols, ToolFormat

_ID_LENGTH = 9  # its templates refuse an id of any other length


class Mistral(ToolFormat):
    name = "mistral"
    opener = "[TOOL_CALLS]"
    template_sign = opener

    def strict_rule(self, symbols: CallSymbols, parallel: bool) -> str:
        more = f'(", " {symbols.call})*' if parallel else ""
        return f'{symbols.text} | {symbols.text_then_opener} " "? "[" {symbols.call} {more} "]"'

    def new_call_id(self) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]


FORMAT = Mistral()
