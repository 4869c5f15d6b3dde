"""A section's own process, which checks.supervisor starts.

    python -m checks.run FUNCTION SCRATCH SECONDS [--rehearse]

Each finding goes to a file as it is made, so a crash or a time limit loses none that came before.
"""

import faulthandler
import importlib
import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FINDINGS = "findings.jsonl"


class Skip(Exception):
    """The section cannot run on this host, for the reason given."""


class Run:
    """What a section is given: where it runs, and how it reports."""

    def __init__(self, scratch: Path, rehearsal: bool) -> None:
        self.scratch = scratch  # shared by the sections of one command, and removed after it
        self.rehearsal = rehearsal
        self._began = time.monotonic()

    def expect(self, passed: bool, claim: str) -> None:
        """A claim that does not hold fails the section, which still goes on."""
        self.say(f"{'ok' if passed else 'FAILED'}: {claim}")
        self.record(kind="check", claim=claim, passed=bool(passed))

    def figure(self, name: str, value: float, unit: str) -> None:
        shown = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        self.say(f"{name}: {shown} {unit}")
        self.record(kind="figure", name=name, value=value, unit=unit)

    def skip_part(self, reason: str) -> None:
        self.say(f"skipped: {reason}")
        self.record(kind="skip", reason=reason)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:5.0f} s  {text}", flush=True)

    def record(self, **finding: object) -> None:
        with (self.scratch / FINDINGS).open("a") as file:
            print(json.dumps(finding), file=file)


def main(function: str, scratch: str, seconds: str, *flags: str) -> None:
    # Shortly before the supervisor ends this process, show where each thread is.
    faulthandler.dump_traceback_later(0.97 * float(seconds))
    faulthandler.enable()
    run = Run(Path(scratch), rehearsal="--rehearse" in flags)
    logging.basicConfig(format="         %(levelname)s %(message)s", stream=sys.stdout)
    logging.getLogger("pdspec").setLevel(logging.WARNING if run.rehearsal else logging.INFO)
    module, _, name = function.partition(":")
    try:
        getattr(importlib.import_module(module), name)(run)
    except Skip as skip:
        run.skip_part(str(skip))
    except Exception as error:
        traceback.print_exc()
        run.expect(False, f"{type(error).__name__}: {error}")
    run.record(kind="end")
    sys.stdout.flush()
    # After an error, NCCL's and the transports' threads can keep a process from ending.
    os._exit(0)


if __name__ == "__main__":
    # Sections import this module by its name, and their Skip must be the one that is caught.
    importlib.import_module("checks.run").main(*sys.argv[1:])
