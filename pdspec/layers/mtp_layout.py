"""Where a family's checkpoints keep their MTP layer, and what that layer reads."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from pdspec.core.config_reader import ConfigReader


@dataclass(frozen=True, kw_only=True)
class MtpLayout:
    """The names after `prefix` are of modules under it. Of several MTP layers, this describes the first."""

    prefix: str  # {layers} stands for the number of decoder layers
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    decoder_layer: str = ""  # empty if that layer's modules lie directly under the prefix
    copies: tuple[str, ...] = ()  # of the target's embedding and LM head, which are not read
    hidden_first: bool = False  # whether the projection takes the hidden state before the embedding
    # Whether it reads hidden states after their final norm: the target's, and its own for deeper draft tokens.
    reads_normed: bool = True
    norm_offset: float = 0.0
    count_keys: tuple[str, ...] = ("num_nextn_predict_layers", "num_mtp_layers")  # in config.json
    implied: bool = False  # whether the published checkpoints have the layer, though config.json does not say so

    def is_named_in(self, raw: Mapping[str, Any]) -> bool:
        """Converters often drop the tensors and keep the key."""
        text = ConfigReader(raw).section("text_config")
        return any(raw.get(key) or text.get(key) for key in self.count_keys)

    def is_expected_by(self, raw: Mapping[str, Any]) -> bool:
        """For a checkpoint whose tensors are made up, or not here yet."""
        return self.implied or self.is_named_in(raw)

    def find(self, names: Set[str], *layer_counts: int) -> str | None:
        """The first prefix, for one of `layer_counts`, under which `names` have what only an MTP layer has."""
        modules = (self.embedding_norm, self.hidden_norm, self.projection, self.final_norm)
        for layers in layer_counts:
            prefix = self.prefix.format(layers=layers)
            if any(f"{prefix}.{module}.weight" in names for module in modules):
                return prefix
        return None
