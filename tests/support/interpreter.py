"""Spares Triton's interpreter work that changes no result. It uses private names of the version in constraints.txt."""

import dataclasses
import functools
import inspect

from triton.language.core import is_builtin
from triton.runtime import interpreter


def skip_idle_work(monkeypatch):
    # Outside debug mode it computes a test for overflow with each integer operation, and never looks at it.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    # At each call inside a kernel it searches the whole language for the builtins that it must replace.
    monkeypatch.setattr(interpreter, "_patch_builtin", _replace_builtins)


def _replace_builtins(namespace, builder, scope):
    for name in _builtins(namespace):
        if is_builtin(member := getattr(namespace, name)):
            interpreter._patch_attr(namespace, name, member, builder, scope)


@functools.cache
def _builtins(namespace):
    return [name for name, _ in inspect.getmembers(namespace, is_builtin)]
