"""What the speculation flags leave for the checkpoints to decide."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Set
from typing import Any

from pdspec.core.config import MTP, DraftConfig, EngineConfig, ModelSource, SpeculationConfig
from pdspec.layers.causal_lm import CausalLM
from pdspec.quant.registry import settings_of
from pdspec.quant.unquantized import Unquantized
from pdspec.spec.drafter import Draft

log = logging.getLogger(__name__)

ReadNames = Callable[[ModelSource], Set[str]]


def choose_default(config: EngineConfig, target: CausalLM, read: ReadNames) -> EngineConfig:
    """Where no flag names a drafter: the MTP layer if `read` finds its tensors, and otherwise n-grams."""
    speculation = config.speculation
    default = speculation.default_draft
    if not default:
        return config
    layout = target.mtp
    if layout and layout.find(read(default.source), target.config.layers):
        return dataclasses.replace(config, speculation=SpeculationConfig(default, adaptive=speculation.adaptive))
    return dataclasses.replace(config, speculation=dataclasses.replace(speculation, default_draft=None))


def log_default(given: EngineConfig, chosen: EngineConfig, target: CausalLM, raw: Mapping[str, Any]) -> None:
    if not given.speculation.default_draft or not target.mtp:
        return
    if chosen.speculation.draft:
        log.info("Speculating with the checkpoint's MTP layer; --speculative-algorithm NGRAM leaves it out")
    elif target.mtp.is_named_in(raw):
        log.info("Speculating with NGRAM: config.json names an MTP layer, but the weights do not hold one")


def settle_draft(settings: DraftConfig, draft: Draft, raw: Mapping[str, Any], target: ModelSource) -> DraftConfig:
    """With the tree that the checkpoint chose, and the format that its weights will have. `raw` is its config."""
    source = settings.source
    follows_target = draft.algorithm == MTP and settings.quantization_unset and not settings_of(raw)
    if follows_target and target.quantization in Unquantized.names:
        source = dataclasses.replace(source, quantization=target.quantization)
    assert draft.needs.tree
    return dataclasses.replace(settings, source=source, tree=draft.needs.tree, unset=())
