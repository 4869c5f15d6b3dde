"""Ctrl-C, at whichever moment it comes, leaves nothing of a call to `pdspec.Engine` running."""

import gc
import itertools
import sys
import threading

import psutil
import pytest
from tqdm import tqdm

import pdspec
from pdspec.launch.batch_runner import BatchRunner
from tests.support.client import wait_until

FLAGS = {"speculative_algorithm": "NONE", "max_total_tokens": 8192, "threads": 1, "max_running_requests": 4}
GREEDY = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}


def interrupt(call, first, moment):
    """Raises KeyboardInterrupt in `call`, so many moments after the function `first` starts. Returns the code there.

    A moment is where Python runs a signal's handler: a function starts, or a built-in one has returned.
    """
    codes = []

    def count(frame, event, _):
        if event in ("call", "c_return") and (codes or frame.f_code is first.__code__):
            codes.append(frame.f_code)
            if len(codes) > moment:
                raise KeyboardInterrupt

    gc.disable()  # Python would drop an exception in a finaliser
    try:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(count)
            call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return codes[-1]


def test_a_batch_is_abandoned_and_the_engine_stays_usable(tiny):
    with pdspec.Engine(model_path=tiny, **FLAGS) as engine:
        expected = engine.generate("a", GREEDY)["output_ids"]

        def generate():
            engine.generate(["a"] * 99, GREEDY | {"max_new_tokens": 500}, use_tqdm=False)

        for moment in itertools.count():
            code = interrupt(generate, BatchRunner.run, moment)
            assert engine.generate("a", GREEDY)["output_ids"] == expected, code
            assert not engine._runner._frontend.live, code
            if code is tqdm.update.__code__:  # the moments after the first wait repeat
                break


def test_a_load_is_abandoned_and_leaves_no_process_or_thread(tiny):
    children = set(psutil.Process().children())
    threads = set(threading.enumerate())
    interrupt(lambda: pdspec.Engine(model_path=tiny, **FLAGS), threading.Thread.start, 0)
    assert set(psutil.Process().children()) <= children

    # The thread has started, and the caller waits for it to say so.
    interrupt(lambda: pdspec.Engine(model_path=tiny, **FLAGS), threading.Event.wait, 0)
    assert set(psutil.Process().children()) <= children
    wait_until(lambda: set(threading.enumerate()) <= threads)
