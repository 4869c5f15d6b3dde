"""Builds csrc/ with CMake alone, since pip's build would fetch its tools."""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from checks.host import require
from checks.run import ROOT, Run, Skip

_PACKAGE = ROOT / "pdspec"
_MODULES = sorted(stub.stem for stub in _PACKAGE.glob("_*.pyi"))  # each is a target of CMake's
_MOST_JOBS = 16

_LOAD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location(*sys.argv[1:])
spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


def is_current() -> bool:
    """Whether every module is there, and no older than its sources."""
    changed = max(path.stat().st_mtime for path in (ROOT / "csrc").rglob("*") if path.is_file())
    for name in _MODULES:
        file = _found_at(name)
        if not file:
            return False
        if file.parent == _PACKAGE and file.stat().st_mtime < changed:
            return False
    return True


def check(run: Run) -> None:
    require("nanobind")
    trial = run.rehearsal and is_current()  # nothing will be kept, so it need not be optimised
    folder = run.scratch / "cmake"
    cmake = _find_tools()
    settings = {
        "SKBUILD": "2",  # asks for the Python modules
        "CMAKE_BUILD_TYPE": "None" if trial else "Release",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": importlib.import_module("nanobind").cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    if not _call([cmake, "-S", str(ROOT / "csrc"), "-B", str(folder), *definitions]):
        run.expect(False, "CMake could not configure csrc/; its output is above")
        return

    jobs = str(min(os.cpu_count() or 1, _MOST_JOBS))
    for name in _MODULES:
        run.say(f"compiling {name}")
        if not _call([cmake, "--build", str(folder), "--target", name, "--parallel", jobs]):
            run.expect(False, f"pdspec.{name} does not compile; the errors are above")
            continue
        (built,) = folder.glob(f"{name}.*.so")
        keep = not trial and not _installed_by_pip(name)
        placed = _place(built, _PACKAGE if keep else run.scratch)
        loads = _call([sys.executable, "-c", _LOAD, f"pdspec.{name}", str(placed)])
        run.expect(loads, f"pdspec.{name} builds and loads")


def _find_tools() -> str:
    """CMake's path, once all that the build needs has been found."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    cmake = shutil.which("cmake", path=search)
    compiler = os.environ.get("CXX") or "c++"
    if not cmake:
        raise Skip("CMake is not installed")
    if not shutil.which(compiler.split()[0]):
        raise Skip(f"there is no C++ compiler ({compiler}); name one with CXX")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Skip("Python's headers are missing; on Debian and Ubuntu they are in python3-dev")
    return cmake


def _call(command: list[str]) -> bool:
    """Shows the output only of a command that fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(done.stdout, flush=True)
    return done.returncode == 0


def _found_at(name: str) -> Path | None:
    spec = importlib.util.find_spec(f"pdspec.{name}")
    return Path(spec.origin) if spec and spec.origin else None


def _installed_by_pip(name: str) -> bool:
    """Such a module is found first, and `make setup` keeps it current."""
    file = _found_at(name)
    return file is not None and file.parent != _PACKAGE


def _place(built: Path, folder: Path) -> Path:
    """By renaming, since writing over a library crashes the processes that have it loaded."""
    unfinished = folder / f".{built.name}"
    shutil.copy(built, unfinished)
    return unfinished.replace(folder / built.name)
