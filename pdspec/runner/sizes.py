"""A worker's networks before their weights are read, and the shapes that one rank's kernels will be given."""

import dataclasses
from dataclasses import dataclass

import torch

from pdspec.cache.grouping import group_layers, one_table
from pdspec.cache.tables import PageTables
from pdspec.core.config import MASK_BITS, EngineConfig, TreeShape
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Part, Rank
from pdspec.core.model_config import ModelConfig
from pdspec.core.moe_config import Routing
from pdspec.core.state_layout import StateLayout
from pdspec.kernels.interface import Kernels
from pdspec.kernels.quantized import Form
from pdspec.layers.attention import require_heads
from pdspec.layers.base import Layer, MatrixShape, Network, Placement
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.experts import ExpertsShape, RoutedExperts
from pdspec.layers.matrix import MatrixLayer
from pdspec.layers.moe import RouterLayer
from pdspec.layers.norm import RMSNorm
from pdspec.loader import hub
from pdspec.loader.checkpoint import Weights, open_weights, read_names
from pdspec.loader.modules import check_network, weight_bytes
from pdspec.models.registry import build_model, parse_config
from pdspec.quant.registry import format_identity
from pdspec.quant.unquantized import Unquantized
from pdspec.runner.draft_choice import choose_default, log_default, settle_draft
from pdspec.runner.placements import draft_placement, kv_dtype_of, target_placement
from pdspec.runner.tower import tower_bytes
from pdspec.spec.drafter import Draft, DraftFiles
from pdspec.spec.registry import build_draft
from pdspec.vision.registry import find_tower
from pdspec.vision.tower import Tower

_NO_DRAFT = "--speculative-algorithm NGRAM"


@dataclass(frozen=True)
class Sizes:
    config: EngineConfig  # with the draft that will run, and its tree as the checkpoint chose it
    rank: Rank
    dtype: torch.dtype  # of the weights that are not quantised
    kv_dtype: torch.dtype
    model: CausalLM
    draft: Draft | None
    draft_weights: Weights | None  # a separate checkpoint is opened early, as its tensors' names say what it is
    placements: dict[Network, Placement]  # the target's, then the draft's
    tables: PageTables
    layout: PageLayout
    context_length: int
    quantization: str  # this and the next are identities, and empty for plain weights
    draft_quantization: str
    state: StateLayout | None = None  # of a hybrid model
    tower: Tower | None = None  # built only on rank 0

    @classmethod
    def read(cls, config: EngineConfig, kernels: Kernels, keep_pages: bool = False) -> "Sizes":
        """With `keep_pages`, a request keeps every token's page to its end, whatever its windows."""
        rank = kernels.group.rank
        raw = hub.read_config(config.model)
        model = build_model(parse_config(raw))
        placements: dict[Network, Placement] = {model: target_placement(config, raw, rank)}
        dtype = placements[model].dtype
        require_heads(model.config, rank.size)
        if config.device.ep_size > 1 and not model.config.moe:
            raise ConfigError(f"--ep-size is {config.device.ep_size}, but the model has no experts; leave it out")
        quantization = format_identity(raw, config.model.quantization)
        tower = find_tower(config, raw)
        if tower and tower.has_mrope:
            model.config.rope.axes(model.config.head_dim)  # refuses a bad mrope_section before any weights are read
        if tower and not rank.number:
            tower.build()

        positions = model.config.max_positions
        context_length = config.context_length or positions
        if context_length > positions:
            raise ConfigError(f"--context-length is {context_length}, but the model has {positions} positions")

        given = config
        config = choose_default(given, model, read_names)
        if not rank.number:
            log_default(given, config, model, raw)

        draft = None
        draft_weights = None
        draft_quantization = ""
        if settings := config.speculation.draft:
            draft_raw = hub.read_config(settings.source)
            if settings.source.has_files_of(config.model):  # those are not downloaded until the model is known to fit
                names = read_names(settings.source)
            else:
                draft_weights = open_weights(settings.source, dtype)
                names = draft_weights.names
            draft = build_draft(DraftFiles(settings, draft_raw, names, model, tower.placeholder_id if tower else None))
            settings = settle_draft(settings, draft, draft_raw, config.model)
            placements[draft.network] = draft_placement(placements[model], draft_raw, settings.source)
            draft_quantization = format_identity(draft_raw, settings.source.quantization)
            require_heads(draft.config, rank.size)
            config = dataclasses.replace(config, speculation=dataclasses.replace(config.speculation, draft=settings))

        page_size = config.scheduler.page_size
        tables = one_table(len(model.kv_specs()), page_size)
        if not keep_pages:
            tables = _page_tables(model, draft, page_size)
        kv_dtype = kv_dtype_of(placements[model])
        sizes = cls(
            config=config,
            rank=rank,
            dtype=dtype,
            kv_dtype=kv_dtype,
            model=model,
            draft=draft,
            draft_weights=draft_weights,
            placements=placements,
            tables=tables,
            layout=_page_layout(model, draft, tables, kv_dtype, kernels.activation_dtype(dtype)),
            context_length=context_length,
            quantization=quantization,
            draft_quantization=draft_quantization,
            tower=tower,
        )
        return sizes.on_rank(rank)

    def on_rank(self, rank: Rank) -> "Sizes":
        """With the pages that a recurrent state takes in that rank's layout."""
        if not (delta_net := self.target.delta_net):
            return dataclasses.replace(self, rank=rank)
        state = StateLayout.fit(delta_net, self.nodes, self.layout, rank.size)
        tables = dataclasses.replace(self.tables, state_pages=state.pages, snapshot_pages=state.snapshot_pages)
        return dataclasses.replace(self, rank=rank, tables=tables, state=state)

    def checked(self, weights: Weights) -> "Sizes":
        """Once the target's `weights` are open. Their tensors, and the draft's, decide each matrix's form."""
        placements: dict[Network, Placement] = {
            self.model: check_network(self.model, weights, self.placements[self.model])
        }
        draft_weights = self.draft_weights
        if self.draft and (settings := self.config.speculation.draft):
            network = self.draft.network
            draft_weights = draft_weights or open_weights(settings.source, self.dtype)
            try:
                placements[network] = check_network(network, draft_weights, self.placements[network])
            except ConfigError as error:
                if self.draft_weights:
                    raise
                raise ConfigError(f"{error}. The model runs without its draft under {_NO_DRAFT}") from error
        return dataclasses.replace(self, placements=placements, draft_weights=draft_weights)

    def settle(self, config: EngineConfig) -> EngineConfig:
        """`config`, with what its flags left for the checkpoints to decide."""
        settled = self.config.speculation
        ngram = settled.ngram if config.speculation.default_draft else config.speculation.ngram
        speculation = dataclasses.replace(config.speculation, draft=settled.draft, ngram=ngram, default_draft=None)
        return dataclasses.replace(config, speculation=speculation)

    @property
    def precision(self) -> str:
        """All the number formats that the responses depend on."""
        parts = [dtype_name(self.dtype)]
        if self.quantization:
            parts.append(f"weights {self.quantization}")
        if self.kv_dtype != self.dtype:
            parts.append(f"KV {dtype_name(self.kv_dtype)}")
        return ", ".join(parts)

    @property
    def target(self) -> ModelConfig:
        return self.model.config

    @property
    def needs(self) -> DraftNeeds:
        return self.draft.needs if self.draft else DraftNeeds()

    @property
    def tree(self) -> TreeShape | None:
        """That which a draft model grows."""
        return self.needs.tree

    @property
    def draft_slots_ahead(self) -> int:
        return self.needs.draft_slots_ahead

    @property
    def weight_bytes(self) -> int:
        networks = sum(weight_bytes(network, placement) for network, placement in self.placements.items())
        return networks + tower_bytes(self.tower, self.config, self.dtype, self.rank)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_bytes(self.rank)

    @property
    def page_size(self) -> int:
        return self.config.scheduler.page_size

    @property
    def nodes(self) -> int:
        """Of the widest tree."""
        return self.config.speculation.max_nodes

    @property
    def slots(self) -> int:
        """Past the last position reach a last step's accepted path, one more pending step, and its drafting."""
        return self.context_length + 3 * MASK_BITS + 2 + self.page_size

    @property
    def networks(self) -> list[ModelConfig]:
        """In the order of their parts of a page."""
        return [self.target, self.draft.config] if self.draft else [self.target]

    @property
    def norm_sizes(self) -> list[int]:
        """The size of each different norm."""
        return sorted({layer.size for layer in self._layers() if isinstance(layer, RMSNorm)})

    def heads(self, network: ModelConfig) -> tuple[int, int]:
        """This rank's query heads and KV heads."""
        queries = self.rank.query_heads(network.heads, network.kv_heads)
        return len(queries), len(self.rank.kv_heads(network.kv_heads))

    def matrices(self, network: Network | None = None) -> list[MatrixShape]:
        """Each different one, as this rank holds it: of one network, or of all."""
        shapes = []
        for each in [network] if network else self.placements:
            for path, module in each.named_modules():
                if isinstance(module, Layer):
                    shapes.append(module.matrix_shape(path, self.placements[each]))
        return list(dict.fromkeys(shape for shape in shapes if shape))

    def experts(self, network: Network | None = None) -> list[ExpertsShape]:
        """Each different layer of experts, as this rank holds it: of one network, or of all."""
        shapes = []
        for each in [network] if network else self.placements:
            for path, module in each.named_modules():
                if isinstance(module, RoutedExperts):
                    shapes.append(module.shape(path, self.placements[each]))
        return list(dict.fromkeys(shapes))

    def forms(self, network: Network | None = None) -> list[Form]:
        """Each different one that quantised matrices and experts have."""
        shapes = self.matrices(network)
        shapes += [shape for experts in self.experts(network) for shape in (experts.gate_up, experts.down)]
        return list(dict.fromkeys(shape.form for shape in shapes if shape.form))

    def routers(self) -> list[tuple[Routing, MatrixShape]]:
        """Each different one."""
        routers = []
        for network, placement in self.placements.items():
            for path, module in network.named_modules():
                if isinstance(module, RouterLayer):
                    routers.append((module.routing, module.matrix_shape(path, placement)))
        return list(dict.fromkeys(routers))

    def rounded_forms(self) -> list[Form]:
        """Those that matrices are quantised to as they are loaded."""
        formats = (placement.weight_format for placement in self.placements.values())
        return list(dict.fromkeys(form for each in formats if isinstance(each, Unquantized) for form in each.forms))

    def embeddings(self) -> list[MatrixShape]:
        """Each different table, the LM head included, as a drafter may copy its rows."""
        shapes = []
        for network, placement in self.placements.items():
            for path, module in network.named_modules():
                if isinstance(module, MatrixLayer) and module.role == "vocabulary":
                    (table,) = module.shards(path, placement)
                    shapes.append(MatrixShape(table.outputs, table.inputs, form=module.form(path, placement)))
        return list(dict.fromkeys(shapes))

    def _layers(self) -> list[Layer]:
        return [module for network in self.placements for module in network.modules() if isinstance(module, Layer)]


def _page_tables(target: CausalLM, draft: Draft | None, page_size: int) -> PageTables:
    specs = target.kv_specs()
    draft_layers = 0.0
    if draft:
        first, *draft_sizes = (
            spec.kv_heads * spec.planes * spec.head_dim for spec in (specs[0], *draft.network.kv_specs())
        )
        draft_layers = sum(draft_sizes) / first
    return group_layers([spec.kind for spec in specs], page_size, target.config.max_positions, draft_layers)


def _page_layout(
    target: CausalLM, draft: Draft | None, tables: PageTables, dtype: torch.dtype, activations: torch.dtype
) -> PageLayout:
    def kv(name: str, network: Network, layers: int) -> Part:
        shapes = sorted({(spec.kv_heads, spec.head_dim) for spec in network.kv_specs()})
        if len(shapes) > 1:
            raise ConfigError(
                f"the {name} model's layers differ in their KV heads or head size, {shapes}, and a page has one shape"
            )
        kv_heads, head_dim = shapes[0]
        planes = network.kv_specs()[0].planes
        return Part(name, dtype_name(dtype), kv_heads, (layers, planes, tables.page_size, head_dim))

    parts = [kv("target", target, tables.layers_per_page)]
    if draft:
        parts.append(kv("draft", draft.network, len(draft.network.kv_specs())))
    if draft and draft.stored_size:
        parts.append(Part("last_hidden", dtype_name(activations), 1, (draft.stored_size,)))
    return PageLayout(tuple(parts))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
