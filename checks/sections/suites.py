"""The tests of tests/cuda, on the GPU.

`make test` runs them on CPU, so a rehearsal runs just one of each kind.
"""

import importlib.util
import os
import subprocess
import sys
from xml.etree import ElementTree

from checks.host import require
from checks.run import ROOT, Run

_FOLDER = ROOT / "tests" / "cuda"
_STEP_FILES = ("test_graphs.py",)
_CONFORMANCE_FILES = ("test_conformance.py",)
_LEFT_OUT = (
    "test_compile.py",  # needs no GPU
    "test_compile_experts.py",
    "test_large_models.py",
    "test_kv_transfer.py",  # the split sections cover it
)
_MOST_PROCESSES = 8  # most of the time goes to Triton's compiler, on the host


def check_kernels(run: Run) -> None:
    names = {path.name for path in _FOLDER.glob("test_*.py")}
    names -= {*_STEP_FILES, *_CONFORMANCE_FILES, *_LEFT_OUT}
    _run_tests(run, sorted(names), rehearsed="test_norm_and_residual")


def check_steps(run: Run) -> None:
    _run_tests(run, list(_STEP_FILES), rehearsed="test_a_step_that_no_bucket_covers")


def check_conformance(run: Run) -> None:
    _run_tests(run, list(_CONFORMANCE_FILES), rehearsed="test_logits and mistral")


def _run_tests(run: Run, names: list[str], rehearsed: str) -> None:
    require("pytest", "transformers")
    results = run.scratch / "junit.xml"
    results.unlink(missing_ok=True)
    # Without tests/conftest.py, which hides the GPU and needs the web stack.
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", str(_FOLDER)]
    command += [f"--junitxml={results}", "-p", "no:cacheprovider"]
    command += [str(_FOLDER / name) for name in names]
    if run.rehearsal:
        command += ["-k", rehearsed]
    elif importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, _MOST_PROCESSES))]
    status = subprocess.run(command).returncode
    if not results.exists():
        run.expect(False, f"pytest ended with status {status} before any test; its output is above")
        return

    passed = 0
    for case in ElementTree.parse(results).iter("testcase"):
        problems = case.findall("failure") + case.findall("error")
        if problems:
            run.expect(False, f"{case.get('name')}: {problems[0].get('message', '')[:200]}")
        elif (skipped := case.find("skipped")) is not None:
            run.skip_part(f"{case.get('name')}: {skipped.get('message')}")
        else:
            passed += 1
    claim = f"{passed} tests passed, and pytest ended with status {status}"
    run.expect(status == 0 and passed > 0, claim)
