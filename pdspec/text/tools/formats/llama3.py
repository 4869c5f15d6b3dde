"""Llama 3: a JSON object, after <|python_tag|> or at the very start of the response."""

from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.base import CallSymbols, ToolFormat
from pdspec.text.tools.json_calls import read_json_calls


class Llama3(ToolFormat):
    name = "llama3"
    opener = "<|python_tag|>"
    arguments_key = "parameters"
    template_sign = "<|start_header_id|>"
    priority = -1  # models tuned for other formats keep Llama's headers

    def strict_rule(self, symbols: CallSymbols, parallel: bool) -> str:
        text_that_is_no_call = r"/[^{\s<](.|\n)*/"
        return f"{text_that_is_no_call} | {symbols.opener}? {symbols.call}"

    def read_bare_calls(self, scanner: Scanner) -> Steps[None]:
        if (yield from scanner.next_is("{")):
            yield from read_json_calls(scanner, "", self.closer)


FORMAT = Llama3()
