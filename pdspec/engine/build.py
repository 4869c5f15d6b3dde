"""Puts an engine together from its config."""

import hashlib
import logging
import secrets

from pdspec.cache.pages import PagePool
from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.messages import Endpoint
from pdspec.core.worker import COLOCATED, PREFILL, PROTOCOL_VERSION, Fingerprint, TextAssets, WorkerInfo
from pdspec.distributed.leader import Followers
from pdspec.engine.costs import rough_costs, seed_costs
from pdspec.engine.device import check_gpus, open_kernels
from pdspec.engine.engine import Engine
from pdspec.runner.load import Loaded, load_runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.spec.budget import Budget
from pdspec.spec.policy import DraftNeeds, Speculation
from pdspec.transfer.interface import Transport
from pdspec.transfer.select import choose_backend, open_transport
from pdspec.transfer.sharded import ShardedTransport

log = logging.getLogger(__name__)


def load(config: EngineConfig, taps: tuple[int, ...] = ()) -> Loaded:
    """For a tool that reaches into the networks, and so needs them whole."""
    if config.device.tp_size > 1:
        raise ConfigError("--tp-size is for serving; this command runs on one device")
    return load_runner(config, open_kernels(config), taps)


def build_engine(config: EngineConfig, text: TextAssets, loaded: Loaded | None = None) -> Engine:
    choose_backend(config.transfer)
    if config.device.kind == "cuda":
        check_gpus(config)
    boot_id, rank, transport = secrets.token_hex(8), Rank(0, config.device.tp_size), None
    followers = Followers(config, boot_id)
    try:
        loaded = loaded or load_runner(config, open_kernels(config, rank, followers.meeting_file))
        others = followers.metadata()
        if config.role != COLOCATED:
            own = open_transport(config.transfer, loaded.pool, boot_id)
            transport = ShardedTransport(own, loaded.layout, rank, others, followers.read)
            log.info("KV transport: %s, %s", transport.name, transport.link)
    except BaseException:
        followers.close()
        raise
    loaded.runner.on_plan = followers.run
    engine = _assemble(config, text, loaded, transport, boot_id)
    engine.on_close = followers.close
    return engine


def _assemble(
    config: EngineConfig, text: TextAssets, loaded: Loaded, transport: Transport | None, boot_id: str
) -> Engine:
    backend, pages = choose_backend(config.transfer), len(loaded.pool) - 1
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
        pool_tokens=pages * config.scheduler.page_size,
    )

    speculation = _speculation(config, loaded)
    scheduler = Scheduler(config.scheduler, PagePool(pages), speculation)
    page_bytes = loaded.layout.page_bytes(Rank())
    return Engine(config, info, text, scheduler, loaded.runner, transport, page_bytes, loaded.fallbacks)


def _speculation(config: EngineConfig, loaded: Loaded) -> Speculation:
    settings, needs, depths = config.speculation, DraftNeeds(), range(0)
    if settings.draft and loaded.draft:
        tree, eagle = settings.draft.tree, bool(loaded.draft.head)  # EAGLE's slot j is made from token j + 1
        needs = DraftNeeds(tree, settings.lookahead, int(eagle), int(not eagle), loaded.draft.context_length)
        depths = range(
            tree.steps if config.device.kind == "cuda" else 1, tree.steps + 1
        )  # each depth would need graphs
    if not settings.adaptive or settings.max_nodes == 1:
        return Speculation(needs, settings.max_nodes - 1)
    # A prefill worker verifies no guesses. If its role changes, it starts from a rough curve, which live steps refit.
    costs = rough_costs(config.device.kind) if config.role == PREFILL else seed_costs(config, loaded)
    return Speculation(needs, settings.max_nodes - 1, Budget(costs, depths, needs.tree.topk if needs.tree else 1))


def _fingerprint(config: EngineConfig, loaded: Loaded, text: TextAssets, backend: str) -> Fingerprint:
    speculation = config.speculation
    drafters = [loaded.draft.algorithm] if loaded.draft else []
    drafters += ["NGRAM"] if speculation.ngram else []
    return Fingerprint(
        protocol=PROTOCOL_VERSION,
        dtype=loaded.dtype,
        config=_digest(loaded.target.config),
        weights=loaded.target.digest,
        tokenizer=_digest(text),
        page_size=config.scheduler.page_size,
        page_layout=str(loaded.layout),
        drafter=",".join(drafters) or "NONE",
        draft_weights=_digest((loaded.draft.head or loaded.draft.config, loaded.draft.digest)) if loaded.draft else "",
        transport=backend,
    )


def _digest(record: object) -> str:
    return hashlib.sha256(repr(record).encode()).hexdigest()[:16]
