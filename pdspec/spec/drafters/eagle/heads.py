"""The EAGLE heads."""

from torch import Tensor

from pdspec.cache.caches import Caches, LayerCache
from pdspec.device.batch import ForwardBatch
from pdspec.layers.attention import Attention
from pdspec.layers.base import Layer, StoredNames
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.mlp import GatedMLP
from pdspec.layers.norm import Residual, RMSNorm
from pdspec.layers.vocabulary import Embedding, LmHead
from pdspec.spec.drafters.eagle.config import HeadConfig
from pdspec.spec.head_drafter import Head


class _HeadLayer(Layer):
    def __init__(self, config: HeadConfig, inputs: int) -> None:
        super().__init__()
        layer = config.layer
        self.self_attn = Attention(layer, layer.windows[0], layer.rope, inputs, stores_alone=True)
        self.post_attention_layernorm = RMSNorm(layer.hidden_size, layer.eps)
        self.mlp = GatedMLP(layer)

    def forward(self, x: Tensor, initial: Tensor, cache: LayerCache) -> Tensor:
        """Attention reads `x`. `initial` becomes the residual, and is changed in place."""
        residual = Residual(initial, self.kernels)
        residual.add(self.self_attn(x, cache))
        x = residual.normed(self.post_attention_layernorm)
        residual.add(self.mlp(x))
        return residual.value()


class _Eagle3Layer(_HeadLayer):
    def __init__(self, config: HeadConfig) -> None:
        layer = config.layer
        super().__init__(config, 2 * layer.hidden_size)
        self.input_layernorm = RMSNorm(layer.hidden_size, layer.eps)
        self.hidden_norm = RMSNorm(layer.hidden_size, layer.eps)


class _EagleHead(Head):
    def __init__(self, config: HeadConfig, target: CausalLM) -> None:
        super().__init__(target)
        self.config = config
        if config.own_embedding:
            self.embed_tokens = Embedding(config.layer.vocab_size, config.layer.hidden_size)
        if config.own_vocab:
            self.lm_head = LmHead(config.own_vocab, config.layer.hidden_size)


class Eagle(_EagleHead):
    """EAGLE-1 and 2. It has no norm before attention or at the end."""

    def __init__(self, config: HeadConfig, target: CausalLM, token_map: Tensor | None) -> None:
        super().__init__(config, target)
        hidden_size = config.layer.hidden_size
        self.fc = ReplicatedLinear(2 * hidden_size, hidden_size, config.fc_bias)
        self._layer = self._attach(config.layer_name, _HeadLayer(config, hidden_size))
        if token_map is not None:
            self.reduce_vocabulary(token_map)

    def extend(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[Tensor]:
        return self.decode(batch, target_states[0], caches=caches)

    def extend_kv(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[()]:
        self._layer.module.self_attn.store(self._project(batch, target_states[0]), caches.layer(0, batch))
        return ()

    def decode(self, batch: ForwardBatch, parent_hidden: Tensor, *, caches: Caches) -> tuple[Tensor]:
        x = self._project(batch, parent_hidden)
        return (self._layer.module(x, x, caches.layer(0, batch)),)

    def _project(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        return self.fc(self.kernels.join(self.embedding(batch.tokens), hidden))


class Eagle3(_EagleHead):
    def __init__(self, config: HeadConfig, target: CausalLM) -> None:
        super().__init__(config, target)
        layer = config.layer
        target_size = target.config.hidden_size
        self._aux_norms = [self._attach(name, RMSNorm(target_size, layer.eps)) for name in config.aux_norms]
        self.has_offsets = config.offsets
        self.input_norm = RMSNorm(3 * target_size, layer.eps) if config.norm_joined else None
        self.fc = ReplicatedLinear(3 * target_size, layer.hidden_size, config.fc_bias)
        self._layer = self._attach(config.layer_name, _Eagle3Layer(config))
        self.norm = RMSNorm(layer.hidden_size, layer.eps)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.ignore("t2d")

    def extend(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[Tensor]:
        return self._run(batch, self._project(target_states), caches)

    def extend_kv(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[()]:
        layer = self._layer.module
        normed = layer.hidden_norm(self._project(target_states))
        layer.self_attn.store(self._with_embedding(batch, normed), caches.layer(0, batch))
        return ()

    def decode(self, batch: ForwardBatch, parent_hidden: Tensor, *, caches: Caches) -> tuple[Tensor]:
        if self.config.norm_output:
            parent_hidden = self.norm(parent_hidden)
        return self._run(batch, parent_hidden, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.norm(hidden))

    def _project(self, target_states: tuple[Tensor, ...]) -> Tensor:
        if self._aux_norms:
            target_states = tuple(norm.module(x) for norm, x in zip(self._aux_norms, target_states, strict=True))
        joined = self.kernels.join(*target_states)
        if self.input_norm:
            joined = self.input_norm(joined)
        return self.fc(joined)

    def _with_embedding(self, batch: ForwardBatch, normed: Tensor) -> Tensor:
        embedded = self._layer.module.input_layernorm(self.embedding(batch.tokens))
        return self.kernels.join(embedded, normed)

    def _run(self, batch: ForwardBatch, hidden: Tensor, caches: Caches) -> tuple[Tensor]:
        """`hidden` may become the residual, and so be changed."""
        layer = self._layer.module
        normed = layer.hidden_norm(hidden)
        x = self._with_embedding(batch, normed)
        residual = normed if self.config.norm_before_residual else hidden
        return (layer(x, residual, caches.layer(0, batch)),)
