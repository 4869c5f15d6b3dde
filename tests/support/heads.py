"""Random EAGLE checkpoints in each dialect."""

import json

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import VOCAB

LAYER = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 300.0,
    "vocab_size": VOCAB,
    "max_position_embeddings": 16,  # heads often say less than their target has
}


def random_tensors(layer, prefix, third, extras=(), draft_vocab=None, target_width=64):
    torch.manual_seed(1)
    width, mlp, dim = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    q, kv, inputs = layer["num_attention_heads"] * dim, layer["num_key_value_heads"] * dim, width * (1 + third)
    inner = {
        "self_attn.q_proj": (q, inputs),
        "self_attn.k_proj": (kv, inputs),
        "self_attn.v_proj": (kv, inputs),
        "self_attn.o_proj": (width, q),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "post_attention_layernorm": (width,),
    }
    outer = {"fc": (width, 3 * target_width if third else 2 * width)}
    if third:
        inner |= {"input_layernorm": (width,), "hidden_norm": (width,)}
        outer |= {"norm": (width,)} | ({"lm_head": (draft_vocab, width)} if draft_vocab else {})
    shapes = {f"{prefix}.{n}.weight": s for n, s in inner.items()} | {f"{n}.weight": s for n, s in outer.items()}
    optional = {
        "embed": {"embed_tokens.weight": (VOCAB, width)},
        "fc_bias": {"fc.bias": (width,)},
        "qkv_bias": {f"{prefix}.self_attn.{n}_proj.bias": (size,) for n, size in zip("qkv", (q, kv, kv), strict=True)},
        "qk_norm": {f"{prefix}.self_attn.{n}_norm.weight": (dim,) for n in "qk"},
        "input_norm": {"input_norm.weight": (3 * target_width,)},
        "fc_norm": {f"fc_norm.{i}.weight": (target_width,) for i in range(3)},
    }
    for extra in extras:
        shapes |= optional[extra]
    tensors = {n: torch.randn(s) * (s[1] ** -0.5 if s[1:] else 0.3) + ("norm" in n) for n, s in shapes.items()}
    if draft_vocab and draft_vocab < VOCAB:
        ids = torch.randperm(VOCAB)[:draft_vocab].sort().values
        tensors |= {"d2t": ids - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(VOCAB), ids)}
    return tensors


def save_head(folder, config, tensors, pickled=False):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]} | config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return str(folder)
