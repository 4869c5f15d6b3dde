"""One delta net with random weights, on any kernel set, with states of its own."""

import torch

from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.kernels.delta_net import DeltaWeights
from pdspec.kernels.reference.delta_net import read_state
from tests.support.tensors import make_forward_batch, make_kv, make_states

LAYER = 1
_KV = make_kv(1, 1, 2, torch.float32)  # only for its slots


def config_of(key_heads, group, key_dim, value_dim, conv_size=4):
    return DeltaNetConfig(
        layers=(0, 1),
        key_heads=key_heads,
        value_heads=key_heads * group,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_size=conv_size,
    )


def random_inputs(config, num_tokens):
    """[tokens, qkvz and then ba]"""
    return torch.randn(num_tokens, config.key_heads * config.projected + 2 * config.value_heads)


def path_to(node, parents):
    return [0] if node == 0 else [*path_to(parents[node], parents), node]


class DeltaLayer:
    def __init__(self, kernels, config, nodes):
        generator = torch.Generator().manual_seed(0)
        tensors = (
            torch.randn(config.key_heads, config.conv_size, config.channels, generator=generator) * 0.7,
            torch.logspace(-3, 1, config.value_heads),
            torch.randn(config.value_heads, generator=generator),
            1 + torch.randn(config.value_dim, generator=generator) / 4,
        )
        self.weights = DeltaWeights(*(tensor.to(kernels.device) for tensor in tensors), 1e-6)
        self.cache = make_states(config, config.key_heads, nodes, device=kernels.device)
        self.kernels = kernels

    def __call__(self, *runs):
        """Each run is (req_index, start, inputs), and has the nodes' parents too for a tree."""
        device = self.kernels.device
        config = self.cache.layout.config
        batch = make_forward_batch(_KV, *((req, start, [0] * len(x), *tree) for req, start, x, *tree in runs))
        inputs = torch.cat([run[2] for run in runs]).to(device)
        qkvz, ba = (part.contiguous() for part in inputs.tensor_split([-2 * config.value_heads], 1))
        batch = ForwardBatch(*(tensor.to(device) for tensor in batch.tensors))
        return self.kernels.delta_net(qkvz, ba, batch, self.weights, self.cache, LAYER).cpu()

    def commit(self, req_index, root, path):
        def of(values):
            return torch.tensor([values], device=self.kernels.device)

        nodes = self.cache.layout.nodes
        batch = ScheduledBatch(of(req_index), of(1), of(nodes - 1), of(1), of(0), of(0))
        accepted = Accepted(of(path + [nodes - 1] * (nodes - len(path))), of(len(path) - 1))
        self.kernels.commit_states(self.cache, DeltaWeights.stack([self.weights] * 2), batch, accepted, of(root))

    def state(self, req_index):
        return read_state(self.cache, self.cache.pages[[req_index]], LAYER).cpu()

    def snapshot(self, req_index):
        return read_state(self.cache, self.cache.snapshot_pages[[req_index]], LAYER).cpu()
