"""The memory that a worker's networks take on one rank, from their configs alone."""

from pdspec.cache.tables import RESERVED_SNAPSHOTS
from pdspec.core.config import DraftConfig, EngineConfig, ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.footprint import Footprint
from pdspec.core.layout import Rank
from pdspec.core.state_layout import StateLayout
from pdspec.layers.base import Network, Placement
from pdspec.layers.causal_lm import CausalLM
from pdspec.loader import hub
from pdspec.loader.checkpoint import names_at_hand
from pdspec.loader.modules import weight_bytes
from pdspec.models.registry import build_model, parse_config
from pdspec.runner.draft_choice import choose_default, settle_draft
from pdspec.runner.placements import draft_placement, kv_dtype_of, target_placement
from pdspec.runner.tower import tower_bytes
from pdspec.spec.drafter import DraftFiles
from pdspec.spec.registry import build_draft
from pdspec.vision.registry import find_tower


def read_footprint(config: EngineConfig, rank: Rank) -> Footprint:
    raw = hub.read_config(config.model)
    target = build_model(parse_config(raw))
    placement = target_placement(config, raw, rank)
    networks: list[tuple[Network, Placement]] = [(target, placement)]
    if settings := choose_default(config, target, names_at_hand).speculation.draft:
        networks += _draft_network(settings, config.model, target, placement)

    weights = sum(weight_bytes(*network) for network in networks)
    if not rank.number and (tower := find_tower(config, raw)):
        tower.build()
        weights += tower_bytes(tower, config, placement.dtype, rank)
    specs = [spec for network, _ in networks for spec in network.kv_specs()]
    token_values = sum(spec.planes * len(rank.kv_heads(spec.kv_heads)) * spec.head_dim for spec in specs)
    token_bytes = token_values * kv_dtype_of(placement).itemsize
    context_length = config.context_length or target.config.max_positions
    return Footprint(weights, token_bytes, context_length, _reserve_bytes(target, rank))


def _reserve_bytes(target: CausalLM, rank: Rank) -> int:
    if not (delta_net := target.config.delta_net):
        return 0
    state_bytes = StateLayout(delta_net, nodes=1, page_floats=delta_net.value_dim).state_bytes
    return (1 + RESERVED_SNAPSHOTS) * state_bytes * len(rank.share(delta_net.key_heads)) // delta_net.key_heads


def _draft_network(
    settings: DraftConfig, source: ModelSource, target: CausalLM, placement: Placement
) -> list[tuple[Network, Placement]]:
    raw = hub.read_config(settings.source)
    try:
        draft = build_draft(DraftFiles(settings, raw, set(), target))
        settings = settle_draft(settings, draft, raw, source)
        return [(draft.network, draft_placement(placement, raw, settings.source))]
    except ConfigError:  # the worker sees the draft's tensors too, and so says better what is wrong, if anything
        return []
