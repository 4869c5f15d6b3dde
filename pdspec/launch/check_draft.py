"""`pdspec check-draft`."""

from argparse import Namespace
from pathlib import Path

from pdspec.core.errors import PdspecError
from pdspec.core.worker import COLOCATED
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config, note_sglang_flags
from pdspec.training.check import check_draft


def run(args: Namespace, argv: list[str]) -> None:
    note_sglang_flags(args)
    config = engine_config(args, COLOCATED)
    data = Path(args.data) if args.data else None
    report = check_draft(config, preflight(config), data, args.samples, args.max_new_tokens)
    print(report)
    if report.rates[0] < args.min_acceptance:
        raise PdspecError(
            f"acceptance is poor: {report.rates[0]:.0%} of first draft tokens, against "
            f"--min-acceptance {args.min_acceptance:.0%}. The draft may be for another target, "
            "other auxiliary layers or other kinds of prompt (try yours with --data)."
        )
