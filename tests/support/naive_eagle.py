"""EAGLE heads as the format description gives them: no cache, no paging, and nothing from pdspec."""

import torch
from torch.nn.functional import silu


def target_hidden_states(target, tokens, entering):
    """The residuals that enter the given layers; or, given None, the last hidden state after the final norm."""
    residuals = []
    modules = [*target.model.layers, target.model.norm]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0])) for module in modules]
    last = target.model(torch.tensor([tokens])).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return [last] if entering is None else [residuals[layer] for layer in entering]


class NaiveHead:
    def __init__(self, target, tensors, layer, entering=None, norm_before_residual=False, norm_output=False, window=0):
        self.target = target
        self.layer = layer
        self.entering = entering
        self.norm_before_residual = norm_before_residual
        self.norm_output = norm_output
        self.window = window
        self.positions = torch.arange(512)[:, None]  # under M-RoPE, each pair has a column of its own
        self.w = {name.removeprefix("midlayer.").removeprefix("layers.0."): t for name, t in tensors.items()}

    def norm(self, x, name):
        if f"{name}.weight" not in self.w:
            return x
        return x / (x.pow(2).mean(-1, keepdim=True) + self.layer["rms_norm_eps"]).sqrt() * self.w[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def attention(self, x):
        dim = self.layer["head_dim"]
        length = len(x)
        q, k, v = (self.linear(x, f"self_attn.{n}_proj").view(length, -1, dim).transpose(0, 1) for n in "qkv")
        q, k = self.norm(q, "self_attn.q_norm"), self.norm(k, "self_attn.k_norm")
        rope = self.layer.get("rope_parameters") or self.layer | (self.layer.get("rope_scaling") or {})
        angles = (
            self.positions[:length] / rope.get("factor", 1) * rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        )
        q, k = (torch.complex(*t.chunk(2, -1)) * torch.polar(torch.ones(()), angles) for t in (q, k))
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        scores = (q @ k.conj().transpose(1, 2)).real / dim**0.5 + torch.full((length, length), -torch.inf).triu(1)
        if self.window:
            scores = scores + torch.full((length, length), -torch.inf).tril(-self.window)
        return self.linear((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), "self_attn.o_proj")

    def run(self, tokens, g):
        embedding = self.w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[tokens]
        if self.entering is None:
            x = self.linear(torch.cat([embedding, g], 1), "fc")
            x = x + self.attention(x)
        else:
            normed = self.norm(g, "hidden_norm")
            joined = torch.cat([self.norm(embedding, "input_layernorm"), normed], 1)
            x = (normed if self.norm_before_residual else g) + self.attention(joined)
        y = self.norm(x, "post_attention_layernorm")
        return x + self.linear(silu(self.linear(y, "mlp.gate_proj")) * self.linear(y, "mlp.up_proj"), "mlp.down_proj")

    def logits(self, prefix, drafted, aux_hidden_states=None):
        """For the token after `prefix`, whose last is the root, and then `drafted`."""
        aux_hidden_states = aux_hidden_states or target_hidden_states(self.target, prefix[:-1], self.entering)
        normed = []
        for index, (state, level) in enumerate(zip(aux_hidden_states, ("low", "mid", "high"), strict=False)):
            normed.append(self.norm(self.norm(state, f"fc_norm.{index}"), f"aux_norm_{level}"))
        g = torch.cat(normed, 1)
        if self.entering is not None:
            g = self.linear(self.norm(g, "input_norm"), "fc")
        x = self.run(prefix[1:], g)
        for depth in range(1, len(drafted) + 1):
            g = torch.cat([g, self.norm(x[-1:], "norm") if self.norm_output else x[-1:]])
            x = self.run(prefix[1:] + drafted[:depth], g)
        return self.norm(x[-1], "norm") @ self.w.get("lm_head.weight", self.target.lm_head.weight).T
