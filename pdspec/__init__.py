"""An LLM serving cluster with split prefill and decode, and speculation on both."""

import importlib
from typing import TYPE_CHECKING

from pdspec.core.errors import ConfigError, PdspecError, RequestError

if TYPE_CHECKING:
    from pdspec.launch.python_api import Engine

__all__ = ["ConfigError", "Engine", "PdspecError", "RequestError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Engine is imported on first use, so that importing any part of the package stays quick."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("pdspec.launch.python_api").Engine
