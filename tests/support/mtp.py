"""MTP layers for small targets, under their makers' names, and transformers' MtpModel of the same."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support import checkpoints, formats, language

# By transformers' names.
DEEPSEEK_NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
MIMO_NAMES = {
    "enorm": "token_layernorm",
    "hnorm": "hidden_layernorm",
    "eh_proj": "input_proj",
    "post_norm": "final_layernorm",
}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def is_hybrid(config):
    return hasattr(config, "linear_conv_kernel_dim")


def is_mimo(config):
    return config.model_type == "qwen2"


def prefix_of(config):
    return "model.mtp_layers.0" if is_mimo(config) else f"model.layers.{config.num_hidden_layers}"


class Oracle(torch.nn.Module):
    """transformers' layer, on the side of the norm that the family takes."""

    def __init__(self, target, mtp=None):
        super().__init__()
        self.target = target
        self.is_mimo = is_mimo(target.config)
        target.config.num_mtp_layers = 1
        if self.is_mimo:
            target.config.mtp_hidden_states_first = True
        if self.is_mimo or is_hybrid(target.config):
            target.config.mtp_layer_types = ["full_attention"]
        self.mtp = mtp or MtpModel(target, 1)
        self.layer = self.mtp.layers[0]
        self.layer.use_post_norm = not self.is_mimo

    @torch.no_grad()
    def target_states(self, tokens):
        entering = []
        hook = self.target.model.norm.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0]))
        normed = self.target.model(tokens).last_hidden_state
        hook.remove()
        return entering[0] if self.is_mimo else normed

    def run(self, tokens, states):
        """The new hidden states, and their logits."""
        positions = torch.arange(1, 1 + tokens.shape[1])[None]  # transformers gives a slot the position of its token
        hidden = self.mtp.forward_layer(0, states, positions, None, input_ids=tokens)
        return hidden, self.target.lm_head(self.layer.post_norm(hidden) if self.is_mimo else hidden)

    @torch.no_grad()
    def logits(self, prefix, drafted):
        """For the token after `prefix`, whose last is the root, and then `drafted`."""
        states = self.target_states(torch.tensor([prefix[:-1]]))
        for depth in range(1 + len(drafted)):
            hidden, logits = self.run(torch.tensor([prefix[1:] + drafted[:depth]]), states)
            states = torch.cat([states, hidden[:, -1:]], 1)
        return logits[0, -1]


def one_layer_model(target):
    """A model of the target's family, whose one decoder layer is like that inside an MTP layer."""
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    config.first_k_dense_replace = 0
    if is_mimo(config) or is_hybrid(config):
        config.layer_types = ["full_attention"]
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)


def add_layer(folder, oracle, write=checkpoints.save):
    """Puts the oracle's layer in its target's checkpoint. `write` may quantise, and then rounds the oracle's too."""
    config = oracle.target.config
    carrier = one_layer_model(oracle.target)
    carrier.model.layers[0].load_state_dict(oracle.layer.mtp_block.state_dict())
    scratch = write(Path(folder).with_name("carrier"), carrier, torch.float32)
    oracle.layer.mtp_block.load_state_dict(carrier.model.layers[0].state_dict())

    stored = load_file(Path(scratch, "model.safetensors"))
    first = "model.layers.0."
    tensors = {name.removeprefix(first): tensor for name, tensor in stored.items() if name.startswith(first)}
    if is_hybrid(config):
        tensors = {f"mtp.layers.0.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {f"mtp.{name}.weight": getattr(oracle.layer, theirs).weight for theirs, name in QWEN_NAMES.items()}
        formats.change_tensors(folder, tensors)
        formats.change_config(folder, mtp_num_hidden_layers=1)
        return
    for theirs, name in (MIMO_NAMES if oracle.is_mimo else DEEPSEEK_NAMES).items():
        tensors[f"{name}.weight"] = getattr(oracle.layer, theirs).weight.detach()
    if not oracle.is_mimo:  # zeros, so that a drafter which read these copies would fail
        tensors["embed_tokens.weight"] = torch.zeros(config.vocab_size, config.hidden_size)
        tensors["shared_head.head.weight"] = torch.zeros(config.vocab_size, config.hidden_size)
    formats.change_tensors(folder, {f"{prefix_of(config)}.{name}": tensor for name, tensor in tensors.items()})
    formats.change_config(folder, num_nextn_predict_layers=1)


def random_oracle(target):
    oracle = Oracle(copy.deepcopy(target)).eval().requires_grad_(False)
    oracle.mtp.config._experts_implementation = "eager"
    oracle.target.load_state_dict(target.state_dict())  # a new MtpModel initialises the modules that it borrows
    values = torch.Generator().manual_seed(7)
    for name, tensor in oracle.layer.state_dict().items():
        scale = 0.2 if tensor.ndim == 1 else 1.2 * tensor.shape[-1] ** -0.5
        tensor.copy_(
            torch.randn(tensor.shape, generator=values) * scale + ("norm" in name and not is_hybrid(target.config))
        )
    return oracle


def export(target, folder):
    """Moves the layer out of `target`'s checkpoint, into one like those of SGLang's export_deepseek_nextn.py."""
    config = json.loads(Path(target, "config.json").read_text())
    prefix = f"model.layers.{config['num_hidden_layers']}."
    moved = {name: each for name, each in load_file(Path(target, "model.safetensors")).items() if prefix in name}
    formats.change_tensors(target, dict.fromkeys(moved))
    tensors = {
        name.replace(prefix, "model.layers.0."): tensor
        for name, tensor in moved.items()
        if "embed_tokens" not in name and "shared_head.head" not in name
    }
    file = "nextn_layer_parameters.safetensors"
    folder.mkdir()
    save_file(tensors, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, file)}))
    config |= {"num_hidden_layers": 1, "architectures": [config["architectures"][0] + "NextN"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


_AS_LEARNED = {"num_hidden_layers": 4, "intermediate_size": 192, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_TOY_FAMILIES = {
    "mimo": ("qwen2", {}),
    "glm4_moe": (
        "glm4_moe",
        {
            "first_k_dense_replace": 4,  # so only the MTP layer has experts
            "partial_rotary_factor": 1.0,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
        },
    ),
}


def train_toy(folder, learned, model_type):
    """The `learned` Llama as a model of another family, with an MTP layer that predicts it."""
    family, options = _TOY_FAMILIES[model_type]
    target = checkpoints.random_model(family, **_AS_LEARNED | options)
    torch.manual_seed(0)
    oracle = random_oracle(target)
    target = oracle.target

    weights = {name: torch.zeros_like(tensor) for name, tensor in target.state_dict().items()}  # Qwen2 has biases
    weights |= load_file(Path(learned, "model.safetensors"))
    target.load_state_dict(language.flip_norm_signs(weights))

    _fit(oracle)
    checkpoints.save(folder, target, torch.float32)
    add_layer(folder, oracle)
    formats.change_config(folder, model_type=model_type)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")


def _fit(oracle, steps=300, depths=3):
    """Attention stays random. It would learn to fetch the letter that only the hidden states should give."""
    oracle.layer.requires_grad_()
    oracle.layer.mtp_block.self_attn.requires_grad_(False)
    optimizer = torch.optim.AdamW(oracle.layer.parameters(), 1e-2, (0.9, 0.98))
    for step in range(steps):
        tokens = language.texts(*((16, 16) if step % 4 else (6, 56)))
        states = oracle.target_states(tokens[:, :-1])
        loss = 0
        for depth in range(1, 1 + depths):
            states, logits = oracle.run(tokens[:, depth:-1], states[:, :-1])
            loss += torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, depth + 1 :].flatten())
        optimizer.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 20, 1, 3 * (1 - step / steps))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(oracle.layer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
