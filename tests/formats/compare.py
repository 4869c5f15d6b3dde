import torch
from torch.testing import assert_close

from pdspec.kernels.native import NativeKernels
from tests.support.client import random_prompt
from tests.support.networks import load, logits_in_chunks
from tests.support.ranks import on_ranks

# Each of two ranks has whole groups of 128.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "tie_word_embeddings": False}
TOKENS = random_prompt(100)
# Shares of the largest logit. A library that reads its weights back in 16 bits rounds them, and we do not.
EXACT = 2e-5
BF16_WEIGHTS = 1e-2


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def assert_loads_as(folder, oracle, tolerance=EXACT):
    """`oracle` has the weights that the library itself reads back."""
    expected = oracle.float()(torch.tensor([TOKENS])).logits[0].detach()

    def logits(group):
        model = load(folder, NativeKernels(1, group=group)).model
        assert model.model.layers[0].mlp.down_proj.matrix.scaling, "the weights were not quantised"
        return logits_in_chunks(model, TOKENS)

    for actual in (*on_ranks(1, logits), *on_ranks(2, logits)):
        assert_close(actual, expected, atol=tolerance * expected.abs().max().item(), rtol=0)
