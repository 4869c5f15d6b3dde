"""A worker's tensor-parallel ranks as threads, which start at once. tests/engine/test_ranks.py has real processes."""

import contextlib
import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.engine import build
from pdspec.kernels.native import NativeKernels
from pdspec.runner.load import load_runner
from tests.support.offline import NO_TEXT


def groups(barrier):
    size = barrier.parties
    offered = [None] * size

    class Threads(Group):
        def gather_objects(self, own):
            offered[self.rank.number] = own
            barrier.wait()
            gathered = list(offered)
            barrier.wait()
            return gathered

        def all_reduce(self, x):
            return x.copy_(functools.reduce(torch.add, self.gather_objects(x.clone())))

        def all_gather(self, x, columns):
            return torch.cat(self.gather_objects(x.clone()), 1)[:, :columns].contiguous()

        def broadcast(self, x):
            return self.gather_objects(x.clone())[0].clone()

        def barrier(self, device):
            self.gather_objects(None)

        def least(self, value, device):
            return min(self.gather_objects(value))

    return [Threads(Rank(number, size)) for number in range(size)]


def on_ranks(size, function):
    """What `function(group)` returns on each rank. If one fails, the error raised is its own."""
    barrier = threading.Barrier(size, timeout=60)

    def run(group):
        try:
            return function(group)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, group) for group in groups(barrier)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]


@contextlib.contextmanager
def sharded_engine(config, size, monkeypatch):
    leader, *followers = on_ranks(size, lambda group: load_runner(config, NativeKernels(1, group=group), check=False))
    inboxes = [queue.SimpleQueue() for _ in followers]

    def send(_, scheduler_output):
        for inbox in inboxes:
            inbox.put(scheduler_output)

    def follow(loaded, inbox):
        while scheduler_output := inbox.get():
            if len(scheduler_output.entries.req_indices):
                loaded.runner.finish(loaded.runner.begin(scheduler_output))
            else:
                loaded.runner.add_requests(scheduler_output)

    monkeypatch.setattr(build.Followers, "run", send)
    with ThreadPoolExecutor(size) as pool:
        following = pool.map(follow, followers, inboxes)
        try:
            yield build.build_engine(config, NO_TEXT, leader)
        finally:
            send(None, None)
        list(following)
