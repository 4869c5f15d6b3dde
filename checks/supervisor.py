"""Runs each section in a process of its own, under a time limit, and keeps the report."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checks.run import FINDINGS, ROOT
from checks.sections import Section

FORMAT = 1
PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
NOT_RUN = "not run"


@dataclass
class Result:
    name: str
    status: str = NOT_RUN
    seconds: float = 0.0
    checks: list[dict[str, Any]] = field(default_factory=list)  # claim, passed
    figures: list[dict[str, Any]] = field(default_factory=list)  # name, value, unit
    skips: list[str] = field(default_factory=list)  # why the section, or a part of it, did not run

    @property
    def failures(self) -> list[str]:
        return [check["claim"] for check in self.checks if not check["passed"]]


class Report:
    def __init__(self, file: Path, host: dict[str, Any], rehearsal: bool, names: list[str]) -> None:
        self.file = file
        self.results = {name: Result(name) for name in names}
        self._head = {"format": FORMAT, "rehearsal": rehearsal, "host": host}

    def save(self) -> None:
        sections = [dataclasses.asdict(result) for result in self.results.values()]
        unfinished = self.file.with_suffix(".part")
        unfinished.write_text(json.dumps(self._head | {"sections": sections}, indent=1) + "\n")
        unfinished.replace(self.file)

    def summary(self) -> str:
        lines = []
        for result in self.results.values():
            lines.append(f"{result.name:16} {result.status:8} {result.seconds:4.0f} s")
            lines += [f"    failed: {claim}" for claim in result.failures]
            lines += [f"    skipped: {reason}" for reason in result.skips]
        return "\n".join(lines)

    def succeeded(self, allow_skips: bool) -> bool:
        results = self.results.values()
        if any(result.status in (FAILED, NOT_RUN) for result in results):
            return False
        return allow_skips or not any(result.skips for result in results)


def run_section(section: Section, scratch: Path, seconds: float, rehearsal: bool) -> Result:
    findings = scratch / FINDINGS
    findings.write_text("")
    command = [sys.executable, "-u", "-m", "checks.run"]
    command += [section.function, str(scratch), str(seconds)]
    if rehearsal:
        command.append("--rehearse")

    began = time.monotonic()
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, process_group=0)
    try:
        ending = _describe_exit(process.wait(seconds))
    except subprocess.TimeoutExpired:
        ending = f"it was stopped at the time limit of {seconds:g} s"
    finally:
        # Nothing that it started may hold the GPU while the next section runs.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    result = _read_findings(section.name, findings, ending)
    result.seconds = round(time.monotonic() - began, 1)
    return result


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"its process died: {signal.strsignal(-status)}"
    return f"its process ended early, with status {status}"


def _read_findings(name: str, file: Path, ending: str) -> Result:
    """`ending` is the failure to report if the section did not reach its end."""
    result = Result(name)
    ended = False
    for line in file.read_text().split("\n")[:-1]:  # a killed process may leave half a line
        finding = json.loads(line)
        match finding.pop("kind"):
            case "check":
                result.checks.append(finding)
            case "figure":
                result.figures.append(finding)
            case "skip":
                result.skips.append(finding["reason"])
            case "end":
                ended = True

    if not ended:
        result.checks.append({"claim": ending, "passed": False})
    elif not (result.checks or result.skips):
        result.checks.append({"claim": "it checked nothing", "passed": False})

    if result.failures:
        result.status = FAILED
    elif result.checks:
        result.status = PASSED
    else:
        result.status = SKIPPED
    return result
