"""The decoder that Llama, Mistral and Qwen share. Their differences are all in ModelConfig."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from pdspec.core.model_config import ModelConfig
from pdspec.kernels.interface import Kernels, KvCache, Matrix, Rows
from pdspec.layers.linear import Attention, Loader, Mlp, Output
from pdspec.layers.rope import rope_table
from pdspec.loader.checkpoint import Weights


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Mlp


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, positions: int) -> None:
        self.config = config
        self._kernels = kernels
        load, width = Loader(weights, kernels), config.width
        table = rope_table(config.rope, config.head_dim, positions).to(kernels.device)
        self.embedding, self.head = _load_vocabulary(config, load)
        self._layers = [
            _Layer(
                load.norm(f"model.layers.{i}.input_layernorm", width),
                Attention(load, f"model.layers.{i}.self_attn", config, table, i, width),
                load.norm(f"model.layers.{i}.post_attention_layernorm", width),
                Mlp(load, f"model.layers.{i}.mlp", config),
            )
            for i in range(config.layers)
        ]
        self._norm = load.norm("model.norm", width)
        self.digest = weights.finish(kernels.group)

    def forward(self, rows: Rows, kv: KvCache, taps: Sequence[int] = ()) -> tuple[Tensor, ...]:
        """Each row's last hidden state, after the final norm; then the stream entering each layer in `taps`."""
        k, eps = self._kernels, self.config.eps
        stream, update, features = k.embed(self.embedding, rows.tokens), None, []
        for index, layer in enumerate(self._layers):
            x = k.rms_norm(stream, layer.attention_norm, eps, add=update)
            features += [k.join(stream) for tap in taps if tap == index]
            update = layer.attention(x, rows, kv)
            update = layer.mlp(k.rms_norm(stream, layer.mlp_norm, eps, add=update))
        hidden = k.rms_norm(stream, self._norm, eps, add=update)
        return hidden, *features, *(stream for tap in taps if tap == len(self._layers))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


def _load_vocabulary(config: ModelConfig, load: Loader) -> tuple[Matrix, Output]:
    weight = load.weights.take("model.embed_tokens.weight", config.vocab_size, config.width)
    embedding = load.kernels.pack(weight)
    if not config.tied_head:
        return embedding, load.output("lm_head", config.vocab_size, config.width)
    load.weights.ignore("lm_head.weight")
    if load.rank.size > 1:
        return embedding, Output.of_whole(weight, load.kernels)
    return embedding, Output(embedding, config.vocab_size, load.kernels)
