"""A made-up target, EAGLE-3 head and tokenizer, built so that faults show.

With --load-format dummy, attention is nearly uniform, so a wrong key hardly changes a logit, and no
draft token is accepted. Here attention is sharp, and the target's first layer mostly decides its
output. The head is a copy of that layer, which reads its keys and values from the target's hidden
states. So its drafts are often right, but only while its KV, hidden states and positions are.
"""

import dataclasses
import itertools
import json
import math
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from benchmarks.llama import LLAMA_8B
from checks.run import Run
from pdspec.core.model_config import ModelConfig
from pdspec.core.worker import TextAssets
from pdspec.layers.rope import rope_table
from pdspec.models.registry import parse_config

_LATER_LAYERS = 0.1  # what each adds to the residual, beside the first
# Scales the logits of tokens that the head cannot draft, so that they are rare, as in real text.
_OUTSIDE_DRAFT = 0.8
# The share of the head's input that reaches its output. More would bury a node's logits in its
# parent's.
_RESIDUAL = 2**-6


@dataclass(frozen=True)
class Sizes:
    config: dict[str, Any]
    draft_vocab: int
    prompt: int  # the longest ordinary one
    output: int  # the most tokens in an ordinary response
    long_prompt: int


# Llama-3.1-8B's layers and vocabulary. More layers would only repeat the same launches.
REAL = Sizes(
    LLAMA_8B | {"num_hidden_layers": 4},
    draft_vocab=32000,
    prompt=1500,
    output=64,
    long_prompt=32768,
)
_TOY_CONFIG = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
TOY = Sizes(LLAMA_8B | _TOY_CONFIG, draft_vocab=512, prompt=120, output=24, long_prompt=2048)


@dataclass(frozen=True)
class Model:
    sizes: Sizes
    target: Path
    head: Path

    @property
    def config(self) -> ModelConfig:
        return parse_config(self.sizes.config)

    @property
    def eos(self) -> int:
        return self.config.vocab_size - 1


def device_of(run: Run) -> torch.device:
    return torch.device("cpu" if run.rehearsal else "cuda:0")


def made_up(run: Run) -> Model:
    """Written by the first section that asks for it."""
    sizes = TOY if run.rehearsal else REAL
    model = Model(sizes, run.scratch / "target", run.scratch / "head")
    written = run.scratch / "model-written"
    if not written.exists():
        run.say("writing the made-up weights")
        write_model(model, device_of(run))
        written.touch()
    return model


def full_size(run: Run) -> Model:
    """For --load-format dummy: all of Llama-3.1-8B's layers, where only sizes and speed matter."""
    sizes = TOY if run.rehearsal else dataclasses.replace(REAL, config=LLAMA_8B)
    model = Model(sizes, run.scratch / "dummy-target", run.scratch / "dummy-head")
    _write_configs(model)
    return model


def write_model(model: Model, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    config = model.config
    # Every other token or fewer, so that the head's columns are not the target's ids.
    stride = config.vocab_size // model.sizes.draft_vocab
    draft_ids = torch.arange(model.sizes.draft_vocab) * stride
    target = _target(config, draft_ids.to(device), generator)
    _write_configs(model)
    save_file(target, model.target / "model.safetensors")
    save_file(_head(config, target, draft_ids), model.head / "model.safetensors")


def token_texts(vocab_size: int) -> list[str]:
    """Each byte, then words of letters and digits, then the end token."""
    letters = string.ascii_lowercase + string.digits
    spellings = (itertools.product(letters, repeat=length) for length in (2, 3, 4))
    words = map("".join, itertools.chain.from_iterable(spellings))
    texts = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    return [*itertools.islice(texts, vocab_size - 1), "</s>"]


def read_text_assets(target: Path) -> TextAssets:
    """What a worker would gather from this folder, without transformers, which a host may lack."""
    config = json.loads((target / "config.json").read_text())
    return TextAssets(
        tokenizer_json=(target / "tokenizer.json").read_text(encoding="utf-8"),
        chat_template="",
        special_tokens_json="{}",
        eos_token_ids=(config["eos_token_id"],),
        sampling_defaults_json="{}",
    )


def _write_configs(model: Model) -> None:
    target = {"eos_token_id": model.eos}
    head = {
        "num_hidden_layers": 1,
        "draft_vocab_size": model.sizes.draft_vocab,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
    }
    for folder, own in ((model.target, target), (model.head, head)):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(model.sizes.config | own))
    write_tokenizer(model.target, model.config.vocab_size)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    *texts, eos = token_texts(vocab_size)
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([eos])
    tokenizer.save(str(folder / "tokenizer.json"))


def _target(config: ModelConfig, draft_ids: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    device = generator.device
    hidden_size = config.hidden_size
    q_size = config.heads * config.head_dim
    kv_size = config.kv_heads * config.head_dim

    def matrix(outputs: int, inputs: int, gain: float | Tensor = 1.0) -> Tensor:
        """Inputs of unit size give outputs of size `gain`."""
        values = torch.randn(outputs, inputs, generator=generator, device=device)
        return (values * gain / math.sqrt(inputs)).bfloat16().cpu()

    def norm() -> Tensor:
        values = torch.rand(hidden_size, generator=generator, device=device)
        return (0.8 + 0.4 * values).bfloat16().cpu()

    # Some heads blend many keys, and others pick out a few, even among 32k.
    sharpness = torch.linspace(2, 5, config.heads, device=device)
    sharpness = sharpness.repeat_interleave(config.head_dim)  # [q_size]
    logit_gain = torch.full((config.vocab_size, 1), 2 * _OUTSIDE_DRAFT, device=device)
    logit_gain[draft_ids] = 2
    tensors = {
        "model.embed_tokens": matrix(config.vocab_size, hidden_size, 0.02 * hidden_size**0.5),
        "model.norm": norm(),
        "lm_head": matrix(config.vocab_size, hidden_size, logit_gain),
    }
    for index in range(config.layers):
        gain = _LATER_LAYERS if index else 1.0
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(q_size, hidden_size, sharpness[:, None]),
            "self_attn.k_proj": matrix(kv_size, hidden_size),
            "self_attn.v_proj": matrix(kv_size, hidden_size),
            "self_attn.o_proj": matrix(hidden_size, q_size, 1.5 * gain),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(config.intermediate_size, hidden_size),
            "mlp.up_proj": matrix(config.intermediate_size, hidden_size),
            "mlp.down_proj": matrix(hidden_size, config.intermediate_size, gain),
        }
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _head(config: ModelConfig, target: dict[str, Tensor], draft_ids: Tensor) -> dict[str, Tensor]:
    """Position i has token i + 1's embedding and, as its first aux hidden state, token i's."""
    prefix = "model.layers.0."
    names = [name.removeprefix(prefix) for name in target if name.startswith(prefix)]
    layer = {name: target[prefix + name] for name in names}
    layer["hidden_norm.weight"] = layer["input_layernorm.weight"] * _RESIDUAL

    # The query is token i + 1's, but is rotated as at position i.
    # So its weights are rotated by one position more.
    cos, sin = rope_table(config.rope, config.head_dim, 2)[1, :, None].chunk(2)  # [head_dim / 2, 1]
    q = layer["self_attn.q_proj.weight"].view(config.heads, config.head_dim, -1)
    first, second = q.chunk(2, dim=1)  # [heads, head_dim / 2, hidden_size]
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], 1)
    q = rotated.flatten(0, 1).bfloat16()
    layer["self_attn.q_proj.weight"] = torch.cat([q, torch.zeros_like(q)], 1)
    for name in ("self_attn.k_proj.weight", "self_attn.v_proj.weight"):
        layer[name] = torch.cat([torch.zeros_like(layer[name]), layer[name] / _RESIDUAL], 1)

    return {f"midlayer.{name}": tensor for name, tensor in layer.items()} | {
        "fc.weight": torch.eye(config.hidden_size, 3 * config.hidden_size, dtype=torch.bfloat16),
        "norm.weight": target["model.norm.weight"],
        "lm_head.weight": target["lm_head.weight"][draft_ids],
        "d2t": draft_ids - torch.arange(len(draft_ids)),
    }
