"""DeepSeek-V3.1. Without the line breaks:

<｜tool▁calls▁begin｜>
<｜tool▁call▁begin｜>lookup<｜tool▁sep｜>{"query": "green tea"}<｜tool▁call▁end｜>
<｜tool▁calls▁end｜>
"""

from pdspec.text.conversation import Call
from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.rules import Rules
from pdspec.text.tools.sections import SectionFormat, read_word_then


class DeepSeekV31(SectionFormat):
    name = "deepseekv31"
    aliases = ("deepseek_v31",)
    opener = "<｜tool▁calls▁begin｜>"
    closer = "<｜tool▁calls▁end｜>"
    call_opener = "<｜tool▁call▁begin｜>"
    call_closer = "<｜tool▁call▁end｜>"
    separator = "<｜tool▁sep｜>"
    inner_markers = (call_opener, call_closer, separator)
    template_sign = opener

    def head_rule(self, rules: Rules, name: str) -> str:
        return rules.literal_then(name, self.separator)

    def read_head(self, scanner: Scanner) -> Steps[tuple[str, str]]:
        return read_word_then(scanner, self.separator)

    def write_head(self, call: Call) -> str:
        return call.name + self.separator


FORMAT = DeepSeekV31()
