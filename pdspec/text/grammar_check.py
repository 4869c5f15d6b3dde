"""Checks a grammar without harm to the balancer. A long one is checked in a process of its own.

llguidance follows references by recursion, so a long chain of rules or of `$ref`s overflows the stack, which kills the
process. Its converter for GBNF is Python whose time grows with the square of the rules, and would compete for the GIL.
"""

import functools
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher, gbnf_to_lark

# Shorter ones fit a stack of 2 MiB. A level takes about 3 KiB, and two characters of EBNF or ten of a schema.
_LONG_EBNF_CHARS = 1 << 10
_LONG_WITH_REFERENCES_CHARS = 4 << 10
_LONG_GRAMMAR_CHARS = 16 << 10
# A worker's threads have 8 MiB, so what is compiled here can be compiled there.
_STACK_BYTES = 7 << 20
_CPU_SECONDS = 10
_PROBLEM_CHARS = 500
# llguidance's own test for Lark holds the GIL for minutes on a long run of blank lines.
_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|[?!]?start\s*:)", re.MULTILINE)

_is_child = False


class Verdict(NamedTuple):
    grammar: str = ""  # in llguidance's form
    problem: str = ""
    ended_the_check: bool = False  # whether the problem is the stack or the time that it took


def check(source: str, is_ebnf: bool, embedded: Iterable[str] = ()) -> Verdict:
    """Blocks, but not the interpreter.

    `source` is GBNF or Lark from a user if `is_ebnf`, or else made by us, around any users' grammars in `embedded`.
    """
    needs_child = is_long(source, is_ebnf) or any(is_long(part, is_ebnf=True) for part in embedded)
    if needs_child and not _is_child:
        return _check_in_child(source, is_ebnf)
    return _check(source, is_ebnf)


def is_long(source: str, is_ebnf: bool) -> bool:
    if is_ebnf:
        return len(source) > _LONG_EBNF_CHARS
    if "$ref" in source:
        return len(source) > _LONG_WITH_REFERENCES_CHARS
    return len(source) > _LONG_GRAMMAR_CHARS


def _check(source: str, is_ebnf: bool) -> Verdict:
    if is_ebnf and not _LARK.search(source):
        try:
            source = gbnf_to_lark.gbnf_to_lark(source)
        except Exception as error:  # the converter raises plain Exception
            return Verdict(problem=str(error)[:_PROBLEM_CHARS] or "cannot be parsed")
    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    if failed:
        return Verdict(problem=messages[0].strip().splitlines()[0][:_PROBLEM_CHARS])
    return Verdict(source)


@functools.lru_cache(maxsize=32)
def _check_in_child(source: str, is_ebnf: bool) -> Verdict:
    return run_in_child(_check, source, is_ebnf)


def run_in_child(function: Callable[..., Verdict], *arguments: object) -> Verdict:
    """With limits on the stack and on CPU time, which all the checks that `function` makes then share."""
    job = pickle.dumps((function, arguments, _CPU_SECONDS))
    command = [sys.executable, "-P", "-c", f"import {__name__} as module; module._main()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # the same pdspec, however it was found
    child = subprocess.run(command, input=job, stdout=subprocess.PIPE, env=environment, check=False)
    if -child.returncode in (signal.SIGSEGV, signal.SIGBUS):
        return Verdict(problem="has too long a chain of rules or references", ended_the_check=True)
    if -child.returncode == signal.SIGPROF:
        return Verdict(problem=f"takes more than {_CPU_SECONDS} s to compile", ended_the_check=True)
    child.check_returncode()
    return Verdict(*json.loads(child.stdout))


def _main() -> None:
    global _is_child
    _is_child = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    function, arguments, cpu_seconds = pickle.load(sys.stdin.buffer)
    # This timer ends the process. It counts CPU time, so a busy machine does not bring it nearer.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(function, *arguments).result()
    json.dump(verdict, sys.stdout)
