"""The modules that a quantised checkpoint's config says are left in 16 bits.

Such lists have errors, so a launch goes by the checkpoint's tensors. They count only for a plan, which has none.
"""

import re
from collections.abc import Mapping
from typing import Any

from pdspec.core.config_reader import ConfigReader
from pdspec.quant.reading import matches, spellings
from pdspec.quant.registry import settings_of

_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


class SkipList:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        settings = settings_of(raw)
        settings = ConfigReader(settings).section("quantization") or settings  # ModelOpt's own file nests them
        lists = [settings[key] for key in _KEYS if isinstance(settings.get(key), list)]
        entries = [str(entry) for each in lists for entry in each]
        self._expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]

        # Any other entry is whole parts of a name, with wildcards. So `mlp.gate` is not `mlp.gate_proj`.
        names = [entry.strip(".") for entry in entries if not entry.startswith("re:")]
        patterns = [re.escape(name).replace(r"\*", ".*") for name in names]
        self._names = re.compile(rf"\.({'|'.join(patterns)})\.")

    def __contains__(self, module: object) -> bool:
        if any(self._names.search(f".{name}.") for name in spellings(str(module))):
            return True
        return any(matches(expression, str(module)) for expression in self._expressions)
