"""A command's parser. It tells apart its own flags, those that only SGLang has, and typing mistakes."""

import argparse
import difflib
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from pdspec.core.errors import ConfigError
from pdspec.launch.sglang_flags import Absent, SglangFlags


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *sglang: SglangFlags) -> None:
        """`sglang` are the flags of the programs that the command takes the place of."""
        super().__init__(f"pdspec {command}", "%(prog)s [flags]", description, allow_abbrev=False)
        self._idle = {
            name: reason for program in sglang for reason, names in program.idle.items() for name in names.split()
        }
        self._neutral = {usage for program in sglang for usage in program.neutral.split()}
        self._absent = [feature for program in sglang for feature in program.absent]

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message.replace("unrecognized arguments:", f"{self.prog} does not take"))

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """The result's `idle_flags` has those of SGLang's flags that cannot matter here, by the reason."""
        own: list[str] = []
        idle: dict[str, list[str]] = {}
        problems = []
        for words in by_flag(sys.argv[1:] if args is None else args):
            flag, values = split_flag(words)
            if not flag.startswith("--"):
                own += words
            elif action := self.action_of(flag):
                own += words
                problems += self._absent_values(flag, action, values)
            elif reason := self._idle_reason(flag, values):
                idle.setdefault(reason, []).append(flag)
            else:
                problems.append(self._refusal(flag))
        if problems:
            raise ConfigError("; ".join(problems))
        parsed = super().parse_args(own, namespace)
        parsed.idle_flags = idle
        return parsed

    def action_of(self, flag: str) -> argparse.Action | None:
        """None unless it is one of the command's own flags."""
        return self._option_string_actions.get(flag)

    def group_of(self, flag: str) -> str | None:
        """The heading under which --help lists it."""
        action = self.action_of(flag)
        return next((group.title for group in self._action_groups if action in group._group_actions), None)

    def is_sglang_flag(self, flag: str) -> bool:
        return bool(self._idle_reason(flag, []) or self._feature_of(flag))

    def suggestion(self, flag: str) -> str:
        """The end of a message about a mistyped flag. It is empty if no flag is close."""
        known = [*self._option_string_actions, *(f"--{name}" for name in self._idle)]
        known += sorted(f"--{usage.partition('=')[0]}" for usage in self._neutral)
        # SGLang takes any unambiguous start of a name.
        likely = [name for name in known if name.startswith(flag)]
        likely = likely or difflib.get_close_matches(flag, known, n=1, cutoff=0.85)
        return f"; did you mean {likely[0]}?" if likely else ""

    def _refusal(self, flag: str) -> str:
        feature = self._feature_of(flag)
        if not feature:
            return f"{flag}: {self.prog} has no such flag{self.suggestion(flag)}"
        neutral = sorted(usage for usage in self._neutral if usage.startswith(f"{flag[2:]}="))
        exception = f" (only --{neutral[0]} is accepted)" if neutral else ""
        return f"{flag}: {feature.reason}{exception}"

    def _idle_reason(self, flag: str, values: Sequence[str]) -> str | None:
        name = flag.removeprefix("--")
        if name in self._idle:
            return self._idle[name]
        if f"{name}={' '.join(values)}" in self._neutral:
            return "the value given asks for nothing that pdspec lacks"
        if name.startswith("no-") and self._feature_of(name.removeprefix("no-")):
            return "what it turns off is absent"
        return None

    def _feature_of(self, flag: str) -> Absent | None:
        name = flag.removeprefix("--")
        for feature in self._absent:
            if any(fnmatchcase(name, pattern) for pattern in feature.flags.split()):
                return feature
        return None

    def _absent_values(self, flag: str, action: argparse.Action, values: Sequence[str]) -> list[str]:
        """A refusal for each value that only SGLang has."""
        names = [name.strip().lower() for name in ",".join(values).split(",")]
        return [
            f"{flag} {' '.join(values)}: {feature.reason}"
            for feature in self._absent
            for name in names
            if name in feature.values.get(flag[2:], "").lower().split() and name not in (action.choices or ())
        ]


def by_flag(argv: Iterable[str]) -> list[list[str]]:
    """Each flag with its values. No command has positional arguments, so that needs no knowledge of the flags."""
    groups: list[list[str]] = []
    for word in argv:
        # As in argparse, a word with a space is a value.
        is_flag = word == "-h" or (word.startswith("--") and " " not in word.partition("=")[0])
        if is_flag or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def split_flag(words: Sequence[str]) -> tuple[str, list[str]]:
    """The flag and the values of one of `by_flag`'s groups."""
    flag, equals, attached = words[0].partition("=")
    if equals:
        return flag, [attached, *words[1:]]
    return flag, list(words[1:])
