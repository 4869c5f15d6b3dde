"""These tests need programs that pip does not install. `make test-deploy` puts them on the path."""

import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def run():
    def run(program, *args, check=True, **options):
        assert shutil.which(program), f"{program} is not on the path; run `make test-deploy`"
        result = subprocess.run([program, *map(str, args)], text=True, capture_output=True, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout if check else result

    return run
