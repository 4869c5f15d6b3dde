"""`--dry-run`: every flag of a launch line that would be refused, rather than only the first."""

from argparse import Namespace

from pdspec.core.errors import ConfigError
from pdspec.core.worker import DECODE
from pdspec.launch import settings
from pdspec.launch.flag_groups import Parser


def dry_run(parser: Parser, argv: list[str], problems: list[str]) -> int:
    """`problems` are those found already, in a --config file."""
    required = [action for action in parser._actions if action.required]
    for action in required:
        action.required = False
    accepted: list[str] = []
    for words in _by_flag(argv):
        try:
            parser.parse_args(words)
            accepted += words
        except ConfigError as error:
            flag = words[0].partition("=")[0]
            reason = "no such flag" if "does not take" in str(error) else str(error)
            problems.append(f"{flag}: {reason}")
    args = parser.parse_args(accepted)
    for action in required:
        if getattr(args, action.dest) is None:
            problems.append(f"{action.option_strings[0]}: is needed")
    try:
        _check_together(args)
    except ConfigError as error:
        problems.append(str(error))
    if not problems:
        print("Every flag is accepted.")
        return 0
    for problem in problems:
        print(f"refused: {problem}")
    return 2


def _by_flag(argv: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _check_together(args: Namespace) -> None:
    """Reads no model and touches no device, so it can run anywhere."""
    if hasattr(args, "model_path"):
        role = getattr(args, "disaggregation_mode", DECODE)
        settings.note_idle_flags(args, settings.engine_config(args, role))
    elif isinstance(getattr(args, "decode", None), list):
        from pdspec.launch.lb import worker_urls

        worker_urls(args.prefill, "--prefill")
        worker_urls(args.decode, "--decode")
