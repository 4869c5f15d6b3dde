"""Sections of `make check-cuda` that end in each way that a real one can."""

import os
import signal
import subprocess
import sys
import time

from checks.run import Skip


def passes(run):
    run.expect(True, "all is well")
    run.figure("speed", 3.5, "m/s")


def skips(run):
    raise Skip("it needs two GPUs")


def skips_a_part(run):
    run.expect(True, "the small case is right")
    run.skip_part("the large case does not fit")


def fails(run):
    run.expect(False, "the first is wrong")
    run.expect(True, "the second is right")


def raises(run):
    raise ValueError("no such kernel")


def dies(run):
    run.expect(True, "so far so good")
    os.kill(os.getpid(), signal.SIGKILL)


def idles(run):
    pass


def hangs(run):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
    run.figure("child", child.pid, "")
    time.sleep(200)
