"""Takes a custom tool's input out of the JSON arguments in which the model writes it."""

import json
import re

from pdspec.text.conversation import CUSTOM_INPUT

_HEAD = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_ESCAPE = r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
_CHARACTER = re.compile(rf"{_HIGH_SURROGATE}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|{_ESCAPE}|\\")
# The text so far may end in the middle of an escape, or between the two of one character.
_UNFINISHED = re.compile(rf"(?:{_HIGH_SURROGATE})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?")
_PLAIN = re.compile(r'[^"\\]*')


class InputReader:
    def __init__(self) -> None:
        self._unread = ""
        self._begun = False

    def push(self, arguments: str, last: bool = False) -> str:
        """The input that is now certain. Arguments of another form are the input as they stand."""
        text = self._unread + arguments
        position = 0
        if not self._begun:
            head = _HEAD.match(text)
            if not head:
                self._unread = text
                return text if last else ""
            self._begun = True
            position = head.end()

        pieces = []
        while plain := _PLAIN.match(text, position):
            pieces.append(plain[0])
            position = plain.end()
            escape = _CHARACTER.match(text, position)
            if not escape or _UNFINISHED.fullmatch(text, position):
                break
            pieces.append(_unescape(escape[0]))
            position = escape.end()
        self._unread = text[position:]  # from the closing quote on, it is never read
        return "".join(pieces)


def _unescape(escape: str) -> str:
    """A backslash that begins no escape stands for itself."""
    if escape == "\\":
        return escape
    return str(json.loads(f'"{escape}"')).encode(errors="replace").decode()
