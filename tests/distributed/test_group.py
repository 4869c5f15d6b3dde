"""The all-reduce between CPU ranks, as real processes. Two ranks cannot show the order of a sum, so there are three."""

import os
import subprocess
import sys

import torch
from torch import distributed

from pdspec.core.layout import Rank
from pdspec.distributed.group import Group

RANKS = 3
TOKENS = 37
HIDDEN_SIZE = 50


def term_of(rank):
    return torch.randn(TOKENS, HIDDEN_SIZE, generator=torch.Generator().manual_seed(rank))


def run_rank(rank, folder):
    group = Group.join(Rank(rank, RANKS), torch.device("cpu"), f"{folder}/meeting")
    batched = term_of(rank)
    group.all_reduce(batched)
    alone = torch.cat([group.all_reduce(token) for token in term_of(rank).split(1)])
    torch.save({"batched": batched, "alone": alone}, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


def test_three_cpu_ranks_add_in_rank_order_whatever_the_batch(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    commands = [[sys.executable, "-P", __file__, str(rank), tmp_path] for rank in range(RANKS)]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(180) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()

    expected = term_of(0) + term_of(1) + term_of(2)
    assert not torch.equal(expected, term_of(2) + term_of(1) + term_of(0))  # these terms show the order
    for rank in range(RANKS):
        sums = torch.load(tmp_path / f"{rank}.pt")
        assert torch.equal(sums["batched"], sums["alone"])
        assert torch.equal(sums["batched"], expected)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
