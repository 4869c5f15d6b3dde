"""Block drafters, random in each layout or trained on the toy language, and the logits that an engine drafts from."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import torch

from pdspec.core.config import DraftConfig, ModelSource, SpeculationConfig, TreeShape
from pdspec.core.request import Request, Sampling
from pdspec.kernels.native import NativeKernels
from pdspec.launch.cli import main
from pdspec.spec.block import drafter
from pdspec.training import algorithms
from tests.support import heads, language
from tests.support.checkpoints import VOCAB
from tests.support.offline import small_config, start, steps_of

LAYERS = heads.LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}
MASK = VOCAB - 1
RANK = 12
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 2, "selector_rank": RANK, "selector_top_k": 9}
DSPARK = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}


def config_of(layout, layers=LAYERS, entering=(1, 2), block_size=5, **options):
    leaving = [layer - 1 for layer in entering]
    options = {"block_size": block_size, "mask_token_id": MASK} | options
    if layout == "speculators":
        return {"transformer_layer_config": layers, "aux_hidden_state_layer_ids": list(entering)} | options
    if layout == "z-lab":
        return layers | {"dflash_config": {"target_layer_ids": leaving} | options}
    return layers | {"target_layer_ids": leaving} | options


def shapes_of(config):
    options = config | config.get("dflash_config", {})
    layers = config.get("transformer_layer_config", config)
    hidden = layers["hidden_size"]
    mlp = layers["intermediate_size"]
    dim = layers["head_dim"]
    q = layers["num_attention_heads"] * dim
    kv = layers["num_key_value_heads"] * dim
    vocab = options.get("draft_vocab_size", VOCAB)
    aux_layers = options.get("target_layer_ids") or options["aux_hidden_state_layer_ids"]
    inner = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (q, hidden),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.o_proj.weight": (hidden, q),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    shapes = {
        "fc.weight": (hidden, len(aux_layers) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    if "target_layer_ids" in config:
        shapes |= {"embed_tokens.weight": (VOCAB, hidden), "lm_head.weight": (VOCAB, hidden)}
    if vocab < VOCAB:
        shapes["lm_head.weight"] = (vocab, hidden)
    if width := options.get("conv_kernel_size"):
        for name in ("attention_conv", "mlp_conv"):
            inner[f"{name}.base_kernel"] = (2, width, hidden)
            inner[f"{name}.kernel_projection.weight"] = (2 * width * hidden // options["conv_group_size"], hidden)
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, hidden)
        shapes |= {f"candidate_selector.{name}_codebook": (VOCAB, RANK) for name in ("predecessor", "successor")}
    if options.get("markov_rank"):
        shapes |= {"markov_head.markov_w1.weight": (VOCAB, RANK), "markov_head.markov_w2.weight": (vocab, RANK)}
        shapes |= {"confidence_head.proj.weight": (1, hidden + RANK), "confidence_head.proj.bias": (1,)}
    if options.get("markov_head_type") == "rnn":
        shapes |= {"markov_head.joint_proj.weight": (3 * RANK, 2 * RANK + hidden)}
        shapes |= {"markov_head.joint_proj.bias": (3 * RANK,)}
    for layer in range(layers["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in inner.items()}
    return shapes


def random_tensor(name, shape):
    return torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 0.3) + ("norm" in name)


def random_tensors(config):
    torch.manual_seed(2)
    tensors = {name: random_tensor(name, shape) for name, shape in shapes_of(config).items()}
    vocab = config.get("draft_vocab_size", VOCAB)
    if vocab < VOCAB:
        ids = torch.randperm(VOCAB)[:vocab].sort().values
        tensors |= {"d2t": ids - torch.arange(vocab), "t2d": torch.isin(torch.arange(VOCAB), ids)}
    return tensors


def write(folder, config):
    return heads.save_head(folder, config, random_tensors(config))


def train_toy(folder, target, algorithm):
    """It reads only what leaves the last layer, the one hidden state that has a normed twin to be mistaken for."""
    data = language.write_prompts(folder.with_name("prompts.jsonl"), 300)
    command = f"train-draft --model {target} --data {data} --output {folder} --threads 1 --algorithm {algorithm}"
    recipe = "--max-new-tokens 48 --epochs 8 --batch-tokens 192 --unroll 3 --draft-layers 1"
    with mock.patch.object(algorithms, "_choose_aux_layers", lambda layers: (layers,)):
        assert main(f"{command} {recipe}".split()) == 0


class Chain(NamedTuple):
    """What an engine drafted after `context`, whose last token is the anchor."""

    context: list[int]
    tokens: list[int]
    logits: torch.Tensor  # [depth, draft vocabulary]
    confidences: torch.Tensor  # [depth], or empty


def drafted_chains(target, draft, prompt, new_tokens=6, temperature=0.0, token_map=None, quantization=None):
    """One for each step. The prompt is computed in chunks, and each chain is as deep as the block."""
    source = ModelSource(draft, quantization=quantization)
    settings = DraftConfig(None, source, TreeShape(1, 1, 2), token_map, ("steps", "nodes"))
    config = small_config({"target": target})
    scheduler = dataclasses.replace(config.scheduler, chunk_size=7)
    config = dataclasses.replace(config, speculation=SpeculationConfig(settings, adaptive=False), scheduler=scheduler)
    engine, loaded = start(config, NativeKernels(1))
    propose = drafter.BlockDrafter.propose
    with_confidence = drafter._with_confidence
    chains = []

    def watched(self, req_indices, last_hidden, steps):
        with (
            mock.patch.object(loaded.kernels, "topk", wraps=loaded.kernels.topk) as ranked,
            mock.patch.object(drafter, "_with_confidence", wraps=with_confidence) as rated,
        ):
            trees, accept_probs = propose(self, req_indices, last_hidden, steps)
        req_index = req_indices[0]
        context = loaded.states.tokens[req_index, : loaded.states.lengths[req_index] + 1].tolist()
        logits = torch.cat([call.args[0] for call in ranked.call_args_list])
        confidences = torch.tensor([float(call.args[1]) for call in rated.call_args_list])
        chains.append(Chain(context, trees.tokens[0, 1:].tolist(), logits, confidences))
        return trees, accept_probs

    with mock.patch.object(drafter.BlockDrafter, "propose", watched):
        steps_of(engine, [Request(tuple(prompt), len(prompt), Sampling(new_tokens, temperature, seed=1))])
    assert chains
    return chains
