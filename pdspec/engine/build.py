"""Puts an engine together from its config."""

import dataclasses
import logging
import secrets

from pdspec.cache.pages import PagePool
from pdspec.core.config import EngineConfig, ImageConfig
from pdspec.core.errors import ConfigError
from pdspec.core.identity import identify
from pdspec.core.layout import Rank
from pdspec.core.messages import Endpoint
from pdspec.core.step import Phase
from pdspec.core.worker import COLOCATED, PREFILL, PROTOCOL_VERSION, Fingerprint, TextAssets, WorkerInfo
from pdspec.distributed.leader import Followers
from pdspec.distributed.nodes import Nodes
from pdspec.engine.costs import decode_graphs, rough_costs, seed_costs
from pdspec.engine.device import check_gpus, open_kernels
from pdspec.engine.engine import Engine
from pdspec.runner.load import Loaded, load_runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.spec.budget import Budget
from pdspec.spec.policy import Speculation
from pdspec.tiers.setup import open_shards, open_storage
from pdspec.tiers.tier import Tier
from pdspec.tiers.tiers import Tiers
from pdspec.transfer.interface import WorkerTransport
from pdspec.transfer.select import choose_backend, open_transport
from pdspec.transfer.sharded import ShardedTransport

log = logging.getLogger(__name__)


def load(config: EngineConfig, aux_layers: tuple[int, ...] = ()) -> Loaded:
    """For a tool that reaches into the networks, and so needs them unsharded."""
    if config.device.tp_size > 1:
        raise ConfigError("--tp-size is for serving; this command runs on one device")
    if config.tiers.host or config.tiers.folder:  # a page that is read back has no hidden states for the tool
        raise ConfigError("--enable-hierarchical-cache and --hicache-storage-dir are for serving, not this command")
    config = dataclasses.replace(config, images=ImageConfig(enabled=False))  # its data is text
    return load_runner(config, open_kernels(config), aux_layers)


def build_engine(
    config: EngineConfig, text: TextAssets, loaded: Loaded | None = None, nodes: Nodes | None = None
) -> Engine:
    """`nodes` are the other hosts of a worker that has several. They have all joined."""
    choose_backend(config.transfer)
    if config.device.kind == "cuda":
        check_gpus(config)
    storage = open_storage(config.tiers)
    boot_id = secrets.token_hex(8)
    rank = Rank(0, config.device.tp_size)
    transport = None
    followers = Followers(config, boot_id, nodes)
    try:
        loaded = loaded or load_runner(config, open_kernels(config, rank, followers.meeting))
        tiers = [Tier(shard, followers.call_tier, rank.size) for shard in open_shards(loaded, storage)]
        others = followers.metadata()
        if config.role != COLOCATED:
            own = open_transport(config.transfer, loaded.pool, boot_id)
            transport = ShardedTransport(own, loaded.layout, rank, others, followers.read, loaded.sizes.state)
            log.info("KV transport: %s, %s", transport.name, transport.link)
    except BaseException as error:
        followers.close(error)
        raise
    loaded.runner.on_scheduled = followers.run
    return _assemble(loaded.sizes.settle(config), text, loaded, transport, boot_id, followers, tiers)


def _assemble(
    config: EngineConfig,
    text: TextAssets,
    loaded: Loaded,
    transport: WorkerTransport | None,
    boot_id: str,
    followers: Followers,
    tiers: list[Tier],
) -> Engine:
    backend = choose_backend(config.transfer)
    speculation = _speculation(config, loaded, text)
    pool = PagePool(len(loaded.pool) - 1)
    tower = loaded.sizes.tower
    placeholder = tower.placeholder_id if tower else None
    scheduler = Scheduler(config.scheduler, pool, speculation, loaded.sizes.tables, loaded.context_length, placeholder)
    if tiers:
        scheduler.tiers = Tiers(tiers, scheduler.kv, draft_may_lag=bool(speculation.needs.draft_slots_ahead))
    info = WorkerInfo(
        role=config.role,
        launch_role=config.role,
        fingerprint=_fingerprint(config, loaded, text, backend),
        endpoint=Endpoint(backend, config.transfer.host, boot_id, transport.metadata if transport else b""),
        model_name=config.served_name or config.model.path,
        model_path=config.model.path,
        tokenizer_path=(config.tokenizer or config.model).path,
        vocab_size=loaded.target.config.vocab_size,
        context_length=loaded.context_length,
        pool_tokens=scheduler.pool_tokens,
        pool_pages=pool.total,
        has_logprobs_after_temperature=True,
        max_running_requests=config.scheduler.max_running,
        takes_images=tower is not None,
        tiers=tuple(tier.describe(scheduler.tables) for tier in tiers),
    )
    page_bytes = loaded.layout.page_bytes(Rank())
    return Engine(
        config,
        info,
        text,
        scheduler,
        speculation,
        loaded.runner,
        transport,
        page_bytes,
        loaded.sizes.state.state_bytes if loaded.sizes.state else 0,
        loaded.fallbacks,
        followers.close,
        tower,
    )


def _speculation(config: EngineConfig, loaded: Loaded, text: TextAssets) -> Speculation:
    settings = config.speculation
    needs = loaded.sizes.needs
    max_draft_tokens = settings.max_nodes - 1
    if not settings.adaptive or not max_draft_tokens:
        return Speculation(needs, max_draft_tokens)

    captured = {shape.depth for shape in loaded.runner.graphs.shapes if shape.phase is Phase.DECODE}
    every_depth = range(1, needs.tree.steps + 1) if needs.tree else ()
    depths = [depth for depth in every_depth if depth in captured or not captured]
    # A prefill worker verifies nothing. If its role changes, it starts from a rough curve, which live steps refit.
    costs = rough_costs(config.device.kind) if config.role == PREFILL else seed_costs(config, loaded, text)
    costs.graphs = decode_graphs(loaded)
    costs.topk = needs.tree.topk if needs.tree else 1
    return Speculation(needs, max_draft_tokens, Budget(costs, depths, config.device.overlap))


def _fingerprint(config: EngineConfig, loaded: Loaded, text: TextAssets, backend: str) -> Fingerprint:
    drafters = []
    if loaded.draft:
        drafters.append(loaded.draft.algorithm)
    if config.speculation.ngram:
        drafters.append("NGRAM")
    page_layout = str(loaded.layout)
    if loaded.sizes.tables.frees_pages:
        page_layout += f"; tables {loaded.sizes.tables}"
    return Fingerprint(
        protocol=PROTOCOL_VERSION,
        dtype=loaded.dtype,
        config=identify(loaded.target.config),
        weights=loaded.digest,
        tokenizer=identify(text),
        page_size=config.scheduler.page_size,
        page_layout=page_layout,
        drafter=",".join(drafters) or "NONE",
        draft_weights=loaded.draft_identity,
        transport=backend,
    )
