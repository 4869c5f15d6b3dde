"""The `pdspec` command."""

import contextlib
import gc
import importlib
import logging
import os
import resource
import sys
from argparse import Namespace

from pdspec import __version__
from pdspec.core import tracing
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.core.worker import COLOCATED
from pdspec.launch import flags, logs, settings
from pdspec.launch.config_file import expand_config
from pdspec.launch.dry_run import dry_run
from pdspec.launch.exposure import warn_of_shared_key
from pdspec.launch.flag_groups import PLANNING_FLAGS

log = logging.getLogger(__name__)

_COMMANDS = {
    "up": flags.up_parser,
    "serve": flags.serve_parser,
    "lb": flags.lb_parser,
    "chat": flags.chat_parser,
    "bench": flags.bench_parser,
    "doctor": flags.doctor_parser,
    "check-draft": flags.check_draft_parser,
    "train-draft": flags.train_draft_parser,
}


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    command, *argv = argv or ["--help"]
    if command == "--version":
        print(f"pdspec {__version__}")
        return 0
    if command in ("-h", "--help"):
        lines = [f"  {name:12} {parser().description}" for name, parser in _COMMANDS.items()]
        print("usage: pdspec COMMAND [flags]\n", *lines, "\nEach command has its own --help.", sep="\n")
        return 0
    logs_json = False
    try:
        if command not in _COMMANDS:
            raise ConfigError(f"there is no command {command!r}; there are {', '.join(_COMMANDS)}")
        parser = _COMMANDS[command]()
        problems: list[str] = []
        argv = expand_config(parser, argv, problems)
        if "--dry-run" in argv:
            logs.configure(command, "info", "text")
            return dry_run(parser, argv, problems)
        if problems:
            raise ConfigError("; ".join(problems))
        args = parser.parse_args(argv)
        for flag in PLANNING_FLAGS:
            if getattr(args, flag.removeprefix("--").replace("-", "_"), None):
                raise ConfigError(f"{flag} is for --dry-run, and a launch would not use it")
        settings.check_auto_balance(args)
        prepare_process(_process_name(command, args), args)
        logs_json = args.log_format == "json"
        warn_of_shared_key(args)
        module = importlib.import_module(f"pdspec.launch.{command.replace('-', '_')}")
        module.run(args, argv)
    except PdspecError as error:
        if logs_json:  # a collector would drop a plain line, which is the one that says why the process ended
            log.critical("%s", error)
        else:
            print(f"pdspec: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _process_name(command: str, args: Namespace) -> str:
    """For logs and traces."""
    role: str | None = getattr(args, "disaggregation_mode", None)
    if role is None and command in ("up", "lb"):
        return "balancer"
    if role is None or role == COLOCATED:
        return command
    return role


def prepare_process(name: str, args: Namespace) -> None:
    # Imports make many lasting objects, and tokens many brief ones. Few of either form cycles.
    gc.set_threshold(20_000)
    logs.configure(name, args.log_level, args.log_format)
    if endpoint := settings.traces_url(args):
        tracing.export_to(endpoint, f"pdspec-{name}")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children only ever exec
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each connection is a descriptor, and the default limit can be 256.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
