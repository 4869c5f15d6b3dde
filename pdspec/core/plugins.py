"""Finds the modules that register model families, weight formats and drafters."""

import functools
import importlib
import pkgutil
from importlib.metadata import entry_points

from pdspec.core.errors import ConfigError

ENTRY_POINT_GROUP = "pdspec.plugins"


@functools.cache
def discover(package: str) -> None:
    """Imports each module of `package`, and each that an installed distribution names as a plugin."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        try:
            plugin.load()
        except Exception as error:  # a plugin may raise anything
            raise ConfigError(f"cannot import the plugin {plugin.name} ({plugin.value}): {error!r}") from error
