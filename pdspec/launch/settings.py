"""From flags to configs. Each flag is honoured, refused with the reason, or noted as having no effect."""

import dataclasses
import json
import logging
import math
import os
import re
import ssl
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pdspec.core.config import (
    BalancerConfig,
    DeviceConfig,
    EngineConfig,
    ImageConfig,
    MemoryConfig,
    ModelSource,
    SchedulerConfig,
    Security,
    TierConfig,
    TransferConfig,
)
from pdspec.core.errors import ConfigError
from pdspec.core.worker import COLOCATED, PREFILL
from pdspec.launch.flag_groups import DIST_TIMEOUT, DTYPE_ALIASES, quantization_of
from pdspec.launch.machine import usable_cores, visible_gpus
from pdspec.launch.sglang_flags import BUILT_IN_TEMPLATES, GRPC_TRACES, TEMPLATE_NAMES
from pdspec.launch.speculation_settings import block_steps, speculation_config
from pdspec.loader import hub
from pdspec.text.parser_flags import OTHER_REASONING_PARSERS

log = logging.getLogger(__name__)

_MEMORY_FRACTION = {"cpu": MemoryConfig().fraction, "cuda": 0.85}
_CHUNK_SIZE = {"cpu": SchedulerConfig().chunk_size, "cuda": 2048}
_GRAPH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_OTLP_GRPC_PORT = 4317
_HOST_AND_PORT = re.compile(r"(?:tcp://)?((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[\w:.%]+\]):(\d{1,5})", re.ASCII)

_GPU_FLAGS = (
    "base_gpu_id",
    "cuda_graph_max_bs",
    "cuda_graph_bs",
    "disable_cuda_graph",
    "disable_prefill_cuda_graph",
    "disable_overlap_schedule",
    "disable_custom_all_reduce",
)
_DRAFT_MODEL_FLAGS = (
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_draft_model_path",
    "speculative_draft_model_quantization",
    "speculative_token_map",
)


def engine_config(args: Namespace, role: str) -> EngineConfig:
    device = _device(args)
    model = ModelSource(
        path=args.model_path,
        revision=args.revision,
        download_dir=args.download_dir,
        dummy=args.load_format == "dummy",
        overrides=args.json_model_override_args,
        quantization=quantization_of(args.quantization),
    )
    tokenizer = None
    if args.tokenizer_path:
        tokenizer = ModelSource(args.tokenizer_path, None, args.download_dir)
    backend = args.disaggregation_transfer_backend
    if backend in ("ucx", "mooncake"):
        backend = "nixl"
    chunk_size = args.chunked_prefill_size or _CHUNK_SIZE[device.kind]
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return EngineConfig(
        model=model,
        role=role,
        tokenizer=tokenizer,
        chat_template=_chat_template(args.chat_template),
        served_name=args.served_model_name,
        dtype=DTYPE_ALIASES.get(args.dtype, args.dtype),
        kv_cache_dtype=DTYPE_ALIASES.get(args.kv_cache_dtype, args.kv_cache_dtype),
        context_length=args.context_length,
        threads=args.threads or usable_cores(),
        device=device,
        speculation=speculation_config(args, model),
        scheduler=SchedulerConfig(
            page_size=args.page_size,
            max_running=args.max_running_requests,
            max_queued=args.max_queued_requests,
            chunk_size=min(chunk_size, args.max_prefill_tokens or chunk_size),
            prefix_cache=not args.disable_radix_cache,
        ),
        memory=MemoryConfig(args.mem_fraction_static or _MEMORY_FRACTION[device.kind], args.max_total_tokens),
        transfer=TransferConfig(
            backend=backend,
            host=args.host,
            rdma_devices=_rdma_devices(args.disaggregation_ib_device, device),
            timeout=args.disaggregation_transfer_timeout or TransferConfig().timeout,
            encrypted=bool(args.ssl_certfile),
        ),
        cache_dir=str(Path(cache_home, "pdspec")),
        images=ImageConfig(not args.language_model_only, args.mm_process_config),
        tiers=_tiers(args, device),
    )


def balancer_config(args: Namespace) -> BalancerConfig:
    return BalancerConfig(
        policy=args.policy,
        prefill_policy=args.prefill_policy,
        decode_policy=args.decode_policy,
        max_retries=args.max_retries,
        failover_seconds=args.failover_timeout,
        prefill_fallback=args.prefill_fallback,
        local_prefill_tokens=args.local_prefill_tokens,
        auto_balance=args.auto_balance,
        max_waiting=args.max_queued_requests or BalancerConfig().max_waiting,
        request_seconds=args.request_timeout,
        keep_alive_seconds=args.timeout_keep_alive,
        allowed_origins=tuple(origin for origins in args.allowed_origins for origin in origins),
        image_hosts=image_hosts(args),
    )


def check_auto_balance(args: Namespace) -> None:
    """`pdspec lb` may be given more workers later, but `pdspec up` has all of its own from the start."""
    if getattr(args, "auto_balance", False) and args.prefill == args.decode == 1:
        raise ConfigError(
            "--auto-balance keeps one worker in each role, so with only two it could move none; "
            "raise --prefill or --decode"
        )


def image_hosts(args: Namespace) -> tuple[str, ...]:
    return tuple(host for hosts in args.allowed_media_domains for host in hosts)


def api_key(args: Namespace) -> str | None:
    return args.api_key or os.environ.get("PDSPEC_API_KEY", "").strip() or None


def cluster_token(args: Namespace) -> str | None:
    return args.cluster_token or os.environ.get("PDSPEC_CLUSTER_TOKEN", "").strip() or None


def meeting_address(args: Namespace) -> tuple[str, int]:
    """Where node 0 listens for the other nodes."""
    example = "as in 10.0.0.1:5000 or [fd00::1]:5000"
    given = args.dist_init_addr
    if not given:
        raise ConfigError(f"--nnodes {args.nnodes} needs --dist-init-addr, node 0's address and a free port, {example}")
    match = _HOST_AND_PORT.fullmatch(given)
    if not match or not 0 < int(match[2]) < 65536:
        raise ConfigError(f"--dist-init-addr {given} is not a host and a port, {example}")
    return match[1].strip("[]"), int(match[2])


def dist_timeout(args: Namespace) -> float:
    return float(args.dist_timeout or DIST_TIMEOUT)


def traces_url(args: Namespace) -> str | None:
    """Where to post spans. SGLang takes HOST:PORT, which is a collector's gRPC port, and has one by default."""
    endpoint: str | None = getattr(args, "otlp_traces_endpoint", None)
    if not endpoint:
        if getattr(args, "enable_trace", False):
            raise ConfigError(f"--enable-trace with no endpoint: {GRPC_TRACES.reason}")
        return None
    try:
        parts = urlsplit(endpoint)
        is_grpc = parts.port == _OTLP_GRPC_PORT and not parts.path.strip("/")
    except ValueError as error:
        raise ConfigError(f"--otlp-traces-endpoint {endpoint} is not a URL: {error}") from None
    if is_grpc or parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError(f"--otlp-traces-endpoint {endpoint}: {GRPC_TRACES.reason}")
    return parts._replace(path=parts.path or "/v1/traces").geturl()


def security_config(args: Namespace) -> Security:
    if bool(args.ssl_certfile) != bool(args.ssl_keyfile):
        raise ConfigError("--ssl-certfile and --ssl-keyfile go together")
    try:
        if args.ssl_ca_certs or args.ssl_certfile:  # loaded only to check the files
            context = ssl.create_default_context(cafile=args.ssl_ca_certs)
            if args.ssl_certfile:
                context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(f"cannot use --ssl-certfile, --ssl-keyfile or --ssl-ca-certs: {error}") from error
    return Security(api_key(args), cluster_token(args), args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)


def note_sglang_flags(args: Namespace) -> None:
    """Logs those of SGLang's flags that were given, and can have no effect on any process."""
    for reason, given in args.idle_flags.items():
        log.info("No effect, as %s: %s", reason, ", ".join(given))


def note_idle_flags(args: Namespace, config: EngineConfig) -> None:
    """Logs the flags that were given but have no effect on this worker."""

    def note(reason: str, *names: str) -> None:
        given = [f"--{name.replace('_', '-')}" for name in names if getattr(args, name, None)]
        if given:
            log.info("No effect, as %s: %s", reason, ", ".join(given))

    note_sglang_flags(args)
    note("a model's own code is never run", "trust_remote_code")
    if getattr(args, "reasoning_parser", None) not in OTHER_REASONING_PARSERS:
        note("thoughts are always set apart", "reasoning_parser")
    if config.device.kind == "cpu":
        note("this is a CPU worker", *_GPU_FLAGS)
        if not config.tiers.folder:
            note("a CPU worker's pool is host memory already; give --hicache-storage-dir", "enable_hierarchical_cache")
    else:
        note("this is a GPU worker", "threads")
    if not config.tiers.host and not config.tiers.folder:
        note("there is no cache tier", "hicache_size")
    if config.device.nnodes == 1:
        note("this worker's ranks share a host", "dist_init_addr", "dist_timeout")
    elif config.device.kind == "cuda":
        note("symmetric memory is only used within one host", "disable_custom_all_reduce")
    if config.role != COLOCATED:
        note("the balancer chooses the seeds", "random_seed")
    if config.role != PREFILL:
        note("it is for prefill workers", "disaggregation_bootstrap_port")
    if config.role == COLOCATED:
        note("a colocated server moves no KV", "disaggregation_transfer_timeout")
    draft = config.speculation.draft
    if config.speculation.default_draft:
        note("no draft model runs, unless the checkpoint has an MTP layer", *_DRAFT_MODEL_FLAGS)
    elif not draft:
        note("no draft model runs", *_DRAFT_MODEL_FLAGS)
    elif block_steps(args, draft.algorithm):
        note("the block size gives the depth", "speculative_num_steps")
    for algorithm in ("DFLASH", "DSPARK"):
        if not draft or draft.algorithm not in (algorithm, None):
            note(f"it is for {algorithm}", f"speculative_{algorithm.lower()}_block_size")
    if args.max_prefill_tokens != config.scheduler.chunk_size:
        note("--chunked-prefill-size is smaller", "max_prefill_tokens")
    if args.max_total_tokens:
        note("--max-total-tokens sizes the pool", "mem_fraction_static")
    if args.disaggregation_transfer_backend == "mooncake":
        log.warning("pdspec has no Mooncake backend; using nixl, which also moves KV over RDMA")


def _chat_template(value: str | None) -> str | None:
    if value and value in TEMPLATE_NAMES.split() and not Path(value).is_file():
        raise ConfigError(f"--chat-template {value}: {BUILT_IN_TEMPLATES.reason}")
    return value


def _tiers(args: Namespace, device: DeviceConfig) -> TierConfig:
    folder = args.hicache_storage_dir
    if folder is None and not args.enable_hierarchical_cache:
        return TierConfig()
    if args.disable_radix_cache:
        raise ConfigError("cache tiers extend the prefix cache, so they cannot go with --disable-radix-cache")
    if folder is not None and (not folder.strip() or "://" in folder):
        raise ConfigError(f"--hicache-storage-dir takes a folder's path, not {folder!r}; mount a remote store as one")
    if folder:
        folder = str(Path(folder).expanduser().absolute())
    size = math.ceil((args.hicache_size or 0) * 1e9)
    return TierConfig(host=device.kind == "cuda", folder=folder, size=size or None)


def _device(args: Namespace) -> DeviceConfig:
    _require_divisor("--ep-size", args.ep_size, args.tp_size)
    _check_nodes(args)
    ranks = DeviceConfig(
        first_gpu=args.base_gpu_id,
        tp_size=args.tp_size,
        ep_size=args.ep_size,
        nnodes=args.nnodes,
        node_rank=args.node_rank,
    )
    if args.device == "cpu" or (args.device == "auto" and not visible_gpus()):
        return ranks  # with no overlap, as a CPU's step is over when its launch returns
    return dataclasses.replace(
        ranks,
        kind="cuda",
        graph_sizes=_graph_sizes(args),
        prompt_graphs=not args.disable_prefill_cuda_graph,
        overlap=not args.disable_overlap_schedule,
        custom_all_reduce=not args.disable_custom_all_reduce,
    )


def _check_nodes(args: Namespace) -> None:
    _require_divisor("--nnodes", args.nnodes, args.tp_size)
    if args.node_rank >= args.nnodes:
        raise ConfigError(f"--node-rank {args.node_rank} must be under --nnodes, which is {args.nnodes}")
    if args.nnodes == 1:
        return
    if not hasattr(args, "ray_address"):
        meeting_address(args)
    elif not args.ray_address:
        raise ConfigError("--nnodes needs --ray-address here; without Ray, run `pdspec serve` on each host")
    elif args.node_rank or args.dist_init_addr:
        raise ConfigError("--node-rank and --dist-init-addr are for `pdspec serve`; Ray chooses them for each host")


def _require_divisor(flag: str, value: int, tp_size: int) -> None:
    if tp_size % value:
        divisors = " or ".join(str(size) for size in range(1, tp_size + 1) if tp_size % size == 0)
        raise ConfigError(
            f"{flag} {value} does not divide --tp-size {tp_size}, which counts all of a worker's ranks; "
            f"use {flag} {divisors}, or a --tp-size that is a multiple of {value}"
        )


def _graph_sizes(args: Namespace) -> tuple[int, ...]:
    if args.disable_cuda_graph:
        return ()
    if args.cuda_graph_bs:
        sizes = set(args.cuda_graph_bs)
        largest = args.cuda_graph_max_bs or max(sizes)
    else:
        largest = args.cuda_graph_max_bs or min(args.max_running_requests, _GRAPH_SIZES[-1])
        sizes = {*_GRAPH_SIZES, largest}
    return tuple(sorted(size for size in sizes if size <= largest))


def _rdma_devices(value: str | None, device: DeviceConfig) -> tuple[str, ...]:
    """Those of all this worker's GPUs on this host. Among them, UCX gives each rank the nearest."""
    value = (value or "").strip()
    if value.startswith("{") or value.endswith(".json") or "/" in value:
        by_gpu = _rdma_map(value)
        gpus = [str(gpu) for gpu in range(device.first_gpu, device.first_gpu + device.local_size)]
        for gpu in gpus:
            if not by_gpu.get(gpu) or not isinstance(by_gpu[gpu], str):
                raise ConfigError(f'--disaggregation-ib-device needs an entry for GPU {gpu}, as in "{gpu}": "mlx5_0"')
        value = ",".join(by_gpu[gpu] for gpu in gpus)
    names = [name.strip() for name in value.split(",")]
    return tuple(dict.fromkeys(name for name in names if name))


def _rdma_map(value: str) -> dict[str, Any]:
    """From JSON, or from the file of that name."""
    try:
        return dict(json.loads(value)) if value.startswith("{") else hub.read_json(Path(value).expanduser())
    except (ValueError, ConfigError) as error:
        raise ConfigError(f"--disaggregation-ib-device is not a JSON map by GPU: {error}") from error
