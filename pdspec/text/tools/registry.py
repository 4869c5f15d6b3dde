"""Finds the tool formats, and chooses one for a model."""

import importlib
import pkgutil
import re
from collections.abc import Container

from pdspec.text.tools import formats
from pdspec.text.tools.base import ToolFormat


def _find_formats() -> dict[str, ToolFormat]:
    found: dict[str, ToolFormat] = {}
    for module in pkgutil.iter_modules(formats.__path__, f"{formats.__name__}."):
        tool_format = importlib.import_module(module.name).FORMAT
        for name in (tool_format.name, *tool_format.aliases):
            found[name] = tool_format
    return found


FORMATS = _find_formats()  # by each value of --tool-call-parser
_FALLBACK = FORMATS["hermes"]


def choose_format(name: str, template: str, added_tokens: Container[str] = ()) -> ToolFormat:
    """The named format, or, if the name is empty, the one that the chat template suggests."""
    if name:
        return FORMATS[name]
    if re.search(r"\btools\b", template):
        suggested = [each for each in FORMATS.values() if each.is_suggested_by(template)]
    else:
        # DeepSeek's templates write calls but list no tools. Models distilled from it have its template, but not
        # its tokens, and never learnt its calls.
        suggested = [each for each in FORMATS.values() if each.is_written_by(template) and each.opener in added_tokens]
    return max(suggested, key=lambda each: each.priority, default=_FALLBACK)
