"""Spares Triton's interpreter work that changes no result. It uses private names of the version in constraints.txt."""

import dataclasses
import functools
import inspect

from triton.language.core import is_builtin
from triton.runtime import interpreter
from triton.runtime.interpreter import _get_np_dtype

_NUMPY_DTYPES = {}  # by the name of a Triton type


def skip_idle_work(monkeypatch):
    # Outside debug mode it computes a test for overflow with each integer operation, and never looks at it.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    # At each call inside a kernel it searches the whole language for the builtins that it must replace.
    monkeypatch.setattr(interpreter, "_patch_builtin", _replace_builtins)
    _replace_once_a_launch(monkeypatch)
    # For each operation it builds a table of all NumPy types, to look up one.
    monkeypatch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)


def _replace_once_a_launch(monkeypatch):
    """What a call replaces depends only on the function's module, and stays in place until the launch ends."""
    modules = set()
    launch = interpreter.GridExecutor.__call__
    replace = interpreter._patch_lang

    def launch_anew(self, *args, **kwargs):
        modules.clear()
        return launch(self, *args, **kwargs)

    def replace_if_new(function):
        if function.__module__ in modules:
            return None  # only a launch uses the result, and its call is the first
        modules.add(function.__module__)
        return replace(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)
    monkeypatch.setattr(interpreter, "_patch_lang", replace_if_new)


def _numpy_dtype(dtype):
    name = dtype.scalar.name
    if name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[name] = _get_np_dtype(dtype)
    return _NUMPY_DTYPES[name]


def _replace_builtins(namespace, builder, scope):
    for name in _builtins(namespace):
        if is_builtin(member := getattr(namespace, name)):
            interpreter._patch_attr(namespace, name, member, builder, scope)


@functools.cache
def _builtins(namespace):
    return [name for name, _ in inspect.getmembers(namespace, is_builtin)]
