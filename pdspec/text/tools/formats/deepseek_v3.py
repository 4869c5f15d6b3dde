"""DeepSeek-V3, V3-0324 and R1. They have V3.1's markers, but a call has a type, and its arguments are fenced.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>lookup
```json
{"query": "green tea"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from pdspec.text.conversation import Call
from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.formats.deepseek_v31 import DeepSeekV31
from pdspec.text.tools.rules import Rules
from pdspec.text.tools.sections import read_word_then

_TYPE = "function"
_FENCE = "```json"


class DeepSeekV3(DeepSeekV31):
    name = "deepseekv3"
    aliases = ("deepseek_v3",)
    tail = "\n```"
    between_calls = "\n"
    priority = 1  # its template has V3.1's sign too

    def is_suggested_by(self, template: str) -> bool:
        return super().is_suggested_by(template) and _FENCE in template

    def head_rule(self, rules: Rules, name: str) -> str:
        fenced = rules.literal(f"{name}\n{_FENCE}\n")
        return f"{rules.literal_then(_TYPE, self.separator)} {fenced}"

    def read_head(self, scanner: Scanner) -> Steps[tuple[str, str]]:
        _, typed = yield from read_word_then(scanner, self.separator)
        name, fenced = yield from read_word_then(scanner, _FENCE)
        return name, typed + fenced

    def write_head(self, call: Call) -> str:
        return f"{_TYPE}{self.separator}{call.name}\n{_FENCE}\n"


FORMAT = DeepSeekV3()
