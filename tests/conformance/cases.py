"""The conformance suite's cases. A family, a weight format or a drafter enters the suite by one line of CASES."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pdspec.core.config import (
    DraftConfig,
    EngineConfig,
    MemoryConfig,
    ModelSource,
    SchedulerConfig,
    SpeculationConfig,
    TreeShape,
)
from pdspec.core.request import Request, Sampling
from tests.support import heads
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt

# Nothing here fills a vector register or a tile, and two ranks share the heads and the MLP unevenly.
SIZES = {
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 18,
    "max_position_embeddings": 128,
}
HEAD_LAYER = heads.LAYER | {"hidden_size": SIZES["hidden_size"], "num_attention_heads": 6, "num_key_value_heads": 1}
TREE = TreeShape(steps=3, topk=2, nodes=8)
PAGE_SIZE = 4


def standalone(case, folder):
    """The target with noise in its weights, so that it is often right."""
    return save(folder, case.oracle(noise=0.08), torch.float32)


def first_layer(case, folder):
    """A draft so small that the target's windows still free their pages. It is accepted at high temperatures."""
    model = case.oracle()
    model.model.layers = model.model.layers[:1]
    model.config.num_hidden_layers = 1
    if getattr(model.config, "layer_types", None):
        model.config.layer_types = model.config.layer_types[:1]
    return save(folder, model, torch.float32)


def eagle(case, folder):
    """A random head. It is accepted at high temperatures, where the noise that it shares with the target decides."""
    return heads.save_head(folder, HEAD_LAYER, heads.random_tensors(HEAD_LAYER, "layers.0", third=False))


def eagle3(case, folder):
    config = HEAD_LAYER | {"draft_vocab_size": 231, "eagle_aux_hidden_state_layer_ids": [0, 2, 4], "sliding_window": 6}
    tensors = heads.random_tensors(HEAD_LAYER, "midlayer", True, (), 231, SIZES["hidden_size"])
    return heads.save_head(folder, config, tensors)


@dataclass(frozen=True)
class Case:
    model_type: str
    options: dict = field(default_factory=dict)  # for transformers' config
    write_draft: Callable = standalone
    write_target: Callable = save  # a weight format's writer also rounds the model's weights to what it stored

    def oracle(self, noise=0.0):
        return random_model(self.model_type, noise, **SIZES | self.options)


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
BIASES = {"attention_bias": True, "mlp_bias": True}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.5}
MOSTLY_SLIDING = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
}
GEMMA = MOSTLY_SLIDING | {"query_pre_attn_scalar": 40, "tie_word_embeddings": False}

CASES = {
    "llama": Case("llama", BIASES | {"rope_parameters": LLAMA3}),
    "mistral": Case("mistral", {"sliding_window": 13}, first_layer),
    "qwen2": Case("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 2}, first_layer),
    "qwen3": Case("qwen3", {"rope_parameters": YARN}),
    "smollm3": Case("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}),
    "granite": Case("granite", GRANITE | BIASES),
    "gemma3": Case("gemma3_text", GEMMA, first_layer),
    "ministral": Case("ministral", MOSTLY_SLIDING, first_layer),
    "eagle": Case("granite", GRANITE | {"tie_word_embeddings": True}, eagle),
    "eagle3": Case("gemma3_text", GEMMA | {"tie_word_embeddings": True}, eagle3),
}


def _requests():
    """Greedy, warm and hot. Every other prompt starts with the same five pages, and most outgrow any window."""
    shared = random_prompt(5 * PAGE_SIZE + 1)
    requests = []
    for index, length in enumerate([1, 3, 16, 18, 45, 7]):
        prompt = tuple(shared * (index % 2) + random_prompt(length, index))
        sampling = Sampling(26, temperature=(0.0, 1.0, 100.0)[index % 3], seed=index)
        requests.append(Request(prompt, len(prompt), sampling))
    return requests


REQUESTS = _requests()


@dataclass(frozen=True)
class Written:
    """A case's checkpoints."""

    oracle: torch.nn.Module
    target: str
    draft: str

    def config(self, tree=False, pool_tokens=1024, **scheduler):
        draft = DraftConfig(None, ModelSource(self.draft), TREE) if tree else None
        return EngineConfig(
            ModelSource(self.target),
            dtype="float32",
            speculation=SpeculationConfig(draft, adaptive=False),
            scheduler=dataclasses.replace(SchedulerConfig(PAGE_SIZE, max_running=8), **scheduler),
            memory=MemoryConfig(max_tokens=pool_tokens),
        )


@functools.cache
def write(name, root: Path):
    return write_case(CASES[name], root / name)


def write_case(case, folder: Path):
    oracle = case.oracle()
    target = case.write_target(folder / "target", oracle, torch.float32)
    return Written(oracle, target, case.write_draft(case, folder / "draft"))
