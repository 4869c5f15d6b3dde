"""The last release, installed beside this commit so that tests can run its commands."""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from filelock import FileLock

RELEASE = "c524d3b"
ROOT = Path(__file__).parents[2]
# Without this, `python -m pdspec` would import this commit's package from the working directory.
RELEASE_ENV = {"PYTHONSAFEPATH": "1"}


def release_checkout():
    """A folder with the release's files and a `.venv` that imports them. It is built once, from git history."""
    if given := os.environ.get("PDSPEC_RELEASE_CHECKOUT"):
        folder = Path(given).absolute()
        assert python_of(folder).exists(), f"PDSPEC_RELEASE_CHECKOUT has no .venv; run `make setup` in {folder}"
        return folder
    folder = ROOT / "build" / f"release-{RELEASE}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        finished = folder / ".finished"
        if not finished.exists():
            _extract(folder)
            _install(folder)
            finished.touch()
    return folder


def python_of(checkout):
    return checkout / ".venv/bin/python"


def _extract(folder):
    folder.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        command = ["git", "-C", ROOT, "archive", "--output", archive.name, RELEASE]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, (
            f"git cannot read the release, {RELEASE}: {result.stderr.strip()}. In a shallow clone, run "
            "`git fetch --unshallow`. Or name a checkout of it, after `make setup`, in PDSPEC_RELEASE_CHECKOUT."
        )
        subprocess.run(["tar", "-xf", archive.name, "-C", folder], check=True)


def _install(folder):
    """The release shares this environment's packages, and pip adds those of its dependencies that we have dropped.

    It needs an environment of its own, since an editable install of this commit would win over PYTHONPATH.
    """
    environment = folder / ".venv"
    venv.create(environment, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    own = site.getsitepackages()[0]
    shared = [path for path in sys.path if Path(path).name == Path(own).name]
    (packages / "shared.pth").write_text("\n".join(shared) + "\n")
    install = ["pip", "install", "--quiet", "--disable-pip-version-check", folder]
    subprocess.run([python_of(folder), "-m", *install], check=True)
