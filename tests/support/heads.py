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


def random_tensors(layer, prefix, third, extras=(), draft_vocab=None, target_hidden_size=64):
    torch.manual_seed(1)
    hidden = layer["hidden_size"]
    mlp = layer["intermediate_size"]
    dim = layer["head_dim"]
    q = layer["num_attention_heads"] * dim
    kv = layer["num_key_value_heads"] * dim
    inputs = 2 * hidden if third else hidden
    inner = {
        "self_attn.q_proj": (q, inputs),
        "self_attn.k_proj": (kv, inputs),
        "self_attn.v_proj": (kv, inputs),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
        "post_attention_layernorm": (hidden,),
    }
    outer = {"fc": (hidden, 3 * target_hidden_size if third else 2 * hidden)}
    if third:
        inner |= {"input_layernorm": (hidden,), "hidden_norm": (hidden,)}
        outer["norm"] = (hidden,)
    if draft_vocab:
        outer["lm_head"] = (draft_vocab, hidden)
    shapes = {f"{prefix}.{n}.weight": s for n, s in inner.items()} | {f"{n}.weight": s for n, s in outer.items()}
    optional = {
        "embed": {"embed_tokens.weight": (VOCAB, hidden)},
        "fc_bias": {"fc.bias": (hidden,)},
        "qkv_bias": {f"{prefix}.self_attn.{n}_proj.bias": (size,) for n, size in zip("qkv", (q, kv, kv), strict=True)},
        "qk_norm": {f"{prefix}.self_attn.{n}_norm.weight": (dim,) for n in "qk"},
        "input_norm": {"input_norm.weight": (3 * target_hidden_size,)},
        "fc_norm": {f"fc_norm.{i}.weight": (target_hidden_size,) for i in range(3)},
        "aux_norm": {f"aux_norm_{level}.weight": (target_hidden_size,) for level in ("low", "mid", "high")},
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
