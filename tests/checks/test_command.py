"""What `make check-cuda` reports, however a section ends."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from checks.__main__ import main
from checks.run import ROOT
from checks.sections import SECTIONS, Section

NAMES = ("passes", "skips", "skips_a_part", "fails", "raises", "dies", "idles", "hangs")
TOYS = [Section(name, f"tests.support.toy_sections:{name}", "") for name in NAMES]


@pytest.fixture
def check(tmp_path):
    """Gives the exit status, and the report's sections by name."""

    def check(*arguments):
        with mock.patch.dict(os.environ):
            status = main(["--rehearse", "--output", str(tmp_path), *arguments], TOYS)
        report = json.loads((tmp_path / "check-cuda.json").read_text())
        return status, {section["name"]: section for section in report["sections"]}

    return check


def test_the_summary_names_each_skip_and_skips_fail_only_when_forbidden(check, capfd):
    status, sections = check("passes", "skips", "skips_a_part")
    assert status == 0
    assert [section["status"] for section in sections.values()] == ["passed", "skipped", "passed"]
    assert sections["passes"]["figures"] == [{"name": "speed", "value": 3.5, "unit": "m/s"}]
    summary = capfd.readouterr().out.partition("== Summary")[2]
    assert "skipped: it needs two GPUs" in summary
    assert "skipped: the large case does not fit" in summary

    assert check("skips_a_part", "--no-skips")[0] == 1


def test_a_section_that_goes_wrong_fails_the_command_and_the_next_still_runs(check):
    status, sections = check("fails", "raises", "dies", "idles", "passes")
    assert status == 1
    assert [section["status"] for section in sections.values()] == ["failed"] * 4 + ["passed"]
    claims = {}
    for name, section in sections.items():
        claims[name] = [each["claim"] for each in section["checks"]]
    assert claims["fails"] == ["the first is wrong", "the second is right"]
    assert claims["raises"] == ["ValueError: no such kernel"]
    assert claims["dies"] == ["so far so good", "its process died: Killed"]
    assert claims["idles"] == ["it checked nothing"]


def test_the_time_limit_stops_a_section_and_what_it_started(check):
    status, sections = check("hangs", "--time-limit", "3")
    assert status == 1
    assert "time limit" in sections["hangs"]["checks"][0]["claim"]
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(sections["hangs"]["figures"][0]["value"])
        psutil.wait_procs([child], timeout=2)
        assert child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("arguments", [["nothing"], ["--time-limit", "0"], ["--time-limit", "nan"]])
def test_bad_arguments_are_refused(check, arguments):
    with pytest.raises(SystemExit, match="2"):
        check(*arguments)


def test_every_section_can_be_imported_on_a_bare_host():
    absent = ["aiohttp", "fastapi", "grpc", "llguidance", "nixl_cu13"]
    absent += ["pydantic", "starlette", "transformers", "uvicorn", "zmq"]
    modules = {section.function.partition(":")[0] for section in SECTIONS}
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
