"""One rank of eight of a large mixture of experts, on the meta device."""

import torch

from checks import published
from pdspec.core.config import DeviceConfig, EngineConfig, MemoryConfig, NgramConfig, SchedulerConfig, SpeculationConfig
from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.runner.load import load_runner
from pdspec.runner.step import ScheduledBatch

RANKS = 8


class WithoutPeers(Group):
    """The other ranks are taken to agree. Collectives give their shapes alone."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x, columns):
        return x.repeat(1, self.rank.size)[:, :columns].contiguous()

    def gather_objects(self, own):
        return [own]

    def broadcast(self, x):
        return x

    def barrier(self, device):
        pass

    def least(self, value, device):
        return value


def load_rank(folder, raw, ep_size, number=RANKS - 1):
    """The caller puts read_on_meta in the place of Weights._read."""
    from pdspec.kernels.triton import TritonKernels

    is_hybrid = "linear_conv_kernel_dim" in raw  # its kernels are compiled for the widest tree
    config = EngineConfig(
        published.write_config(folder, raw),
        device=DeviceConfig(tp_size=RANKS, ep_size=ep_size, graph_sizes=(1, 3, 128)),
        speculation=SpeculationConfig(ngram=NgramConfig(nodes=16), adaptive=False)
        if is_hybrid
        else SpeculationConfig(),
        scheduler=SchedulerConfig(chunk_size=8192),
        memory=MemoryConfig(max_tokens=4096),
    )
    return load_runner(config, TritonKernels("meta", WithoutPeers(Rank(number, RANKS))))


def take_step(loaded, shape):
    zeros = torch.zeros(len(ScheduledBatch._fields), shape.requests, dtype=torch.int64, device="meta")
    return loaded.step(ScheduledBatch(*zeros), shape)
