"""Kimi K2. A call's id names its tool, and counts the conversation's calls. Without the line breaks:

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.lookup:0<|tool_call_argument_begin|>{"query": "green tea"}<|tool_call_end|>
<|tool_calls_section_end|>
"""

import itertools
import re
from collections import defaultdict, deque
from dataclasses import replace

from pdspec.text.conversation import Call, Conversation
from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.rules import Rules
from pdspec.text.tools.sections import SectionFormat, read_word_then

_ARGUMENTS = "<|tool_call_argument_begin|>"
_INDEX = "[0-9]{1,9}"
_ID = re.compile(rf"(?:functions\.)?(?P<name>.+):(?P<index>{_INDEX})")


class KimiK2(SectionFormat):
    name = "kimi_k2"
    opener = "<|tool_calls_section_begin|>"
    closer = "<|tool_calls_section_end|>"
    call_opener = "<|tool_call_begin|>"
    call_closer = "<|tool_call_end|>"
    inner_markers = (call_opener, call_closer, _ARGUMENTS)
    ends_thought = True
    template_sign = opener

    def head_rule(self, rules: Rules, name: str) -> str:
        return f"{rules.literal(f'functions.{name}:')} /{_INDEX}/ {rules.marker(_ARGUMENTS)}"

    def read_head(self, scanner: Scanner) -> Steps[tuple[str, str]]:
        id, written = yield from read_word_then(scanner, _ARGUMENTS)
        if match := _ID.fullmatch(id):
            return match["name"], written
        return "", written

    def write_head(self, call: Call) -> str:
        return call.id + _ARGUMENTS

    def new_call_id(self, name: str, index: int) -> str:
        return f"functions.{name}:{index}"

    def first_call_index(self, conversation: Conversation) -> int:
        """Beyond any in the history, so that no id comes twice for a client that has dropped old turns."""
        matches = [_ID.fullmatch(call.id) for turn in conversation.turns for call in turn.calls]
        following = [int(match["index"]) + 1 for match in matches if match]
        return max([len(matches), *following])

    def adapt(self, conversation: Conversation) -> Conversation:
        """Gives every call such an id. The model copies the ids that it is shown, and others would name no tool."""
        indices = itertools.count()
        awaited: dict[str, deque[str]] = defaultdict(deque)  # new ids by the old one, which some servers repeat
        turns = []
        for turn in conversation.turns:
            if turn.calls:
                awaited.clear()
            calls = []
            for call in turn.calls:
                id = self.new_call_id(call.name, next(indices))
                awaited[call.id].append(id)
                calls.append(replace(call, id=id))
            call_id = turn.call_id
            if turn.role == "tool" and (ids := awaited[call_id or ""]):
                call_id = ids.popleft()
            turns.append(replace(turn, calls=calls, call_id=call_id))
        return replace(conversation, turns=turns)


FORMAT = KimiK2()
