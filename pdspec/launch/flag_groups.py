"""The groups of flags that commands share, under SGLang's names wherever it has one."""

import argparse
from typing import Any

from pdspec.core.config import BalancerConfig, NgramConfig, SchedulerConfig, TransferConfig
from pdspec.launch.flag_values import (
    chunk_size,
    count,
    count_or_table,
    host_list,
    image_settings,
    json_object,
    log_level,
    memory_size,
    number,
    origin_list,
    port,
    seconds,
    token_count,
    underscored,
)
from pdspec.launch.parser import Parser
from pdspec.text.parser_flags import OTHER_REASONING_PARSERS
from pdspec.text.tools.registry import FORMATS

DTYPE_ALIASES = {"bf16": "bfloat16", "half": "float16", "fp16": "float16", "float": "float32", "fp32": "float32"}

DRAFT_ALGORITHMS = ("MTP", "EAGLE", "EAGLE3", "DFLASH", "DSPARK", "STANDALONE")
UNQUANTIZED = "unquant"  # SGLang's way to leave the flag out
QUANTIZATIONS = (
    *("int8", "int4", "fp8", UNQUANTIZED),
    # SGLang's names for the formats of checkpoints, which must agree with the checkpoint.
    *("w8a8_fp8", "w8a8_int8", "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "mxfp4"),
)

DIST_TIMEOUT = 1800
PLANNED_PROMPT = 4096
PLANNING_FLAGS = ("--device-memory", "--prompt-tokens")

DEFAULT_HELP = "(default: %(default)s)"

# SGLang's and vLLM's names for models that put their thoughts between <think> and </think>.
_THINK_PARSERS = """auto qwen3 qwen3-thinking qwen4 deepseek-r1 deepseek-v3 deepseek-v4 deepseek-v41 dots flint
    gigachat35 gigachat4 glm45 granite_thinking_parser interns1 iquest_q1 kimi_k2 ling3 mimo minimax nanbeige nemotron_3
    poolside_v1 step3 step3p5 step5 xing4_0 deepseek_r1 deepseek_v3 glm47"""


def quantization_of(name: str | None) -> str | None:
    return None if name == UNQUANTIZED else name


def add_server(parser: Parser, default_port: int) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help=DEFAULT_HELP)
    add("--port", type=port, default=default_port, help=DEFAULT_HELP)
    add("--api-key", help="guards every route but the probes (default: $PDSPEC_API_KEY)")
    add("--cluster-token", help="guards gRPC, KV and /admin (default: $PDSPEC_CLUSTER_TOKEN, or the API key)")
    add("--ssl-certfile", "--tls-cert-path", metavar="FILE", help="serve HTTP and gRPC over TLS")
    add("--ssl-keyfile", "--tls-key-path", metavar="FILE")
    add("--ssl-ca-certs", metavar="FILE", help="who signed the certificates of https:// workers")
    add("--max-queued-requests", type=count, help=f"beyond this, 429 (default: {BalancerConfig().max_waiting})")
    add(
        "--request-timeout",
        "--request-timeout-secs",
        type=seconds,
        default=BalancerConfig().request_seconds,
        help="seconds (default: %(default)g)",
    )
    add(
        "--drain-timeout",
        "--shutdown-grace-period-secs",
        type=number(float, 0),
        default=30,
        help="seconds for responses after SIGTERM (default: 30)",
    )
    add(
        "--timeout-keep-alive",
        type=seconds,
        default=BalancerConfig().keep_alive_seconds,
        help="seconds that an idle connection stays open (default: %(default)g)",
    )
    add(
        "--allowed-origins",
        "--cors-allowed-origins",
        type=origin_list,
        nargs="*",
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="whose pages may call the API from a browser, as in https://example.com",
    )
    add("--otlp-traces-endpoint", metavar="URL", help="as in http://collector:4318/v1/traces")
    add("--enable-trace", action="store_true", help="implied by --otlp-traces-endpoint")
    add("--random-seed", type=int, help="makes the seeds of unseeded requests repeatable")
    add("--enable-metrics", action="store_true", help="always so")
    parser.add_argument_group("images by URL").add_argument(
        "--allowed-media-domains",
        type=host_list,
        nargs="+",
        action="extend",
        default=[],
        metavar="HOST",
        help="that images may be fetched from, as in cdn.example.com or minio:9000 (default: none)",
    )
    add_process(parser)


def add_placement(parser: Parser) -> None:
    add = parser.add_argument_group("placement and fail-over").add_argument
    config = BalancerConfig()
    policies = ["cache_aware", "round_robin", "power_of_two", "random"]
    add("--policy", type=underscored, choices=policies, default=config.policy, help=DEFAULT_HELP)
    add("--prefill-policy", type=underscored, choices=policies, help="(default: --policy)")
    add("--decode-policy", type=underscored, choices=policies, help="(default: --policy)")
    add(
        "--max-retries",
        type=number(int, 0),
        default=config.max_retries,
        help=f"worker deaths that a request outlives {DEFAULT_HELP}",
    )
    add(
        "--failover-timeout",
        type=number(float, 0),
        default=config.failover_seconds,
        help=f"seconds to wait for a worker {DEFAULT_HELP}",
    )
    add(
        "--prefill-fallback",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="decode prefills while no prefill is up",
    )
    add(
        "--local-prefill-tokens",
        type=number(int, 0),
        default=config.local_prefill_tokens,
        help=f"decode computes up to this many of a prompt that it has mostly cached; 0 for never {DEFAULT_HELP}",
    )
    add("--auto-balance", action="store_true", help="move workers to the role that is short, as the load changes")


def add_process(parser: Parser) -> None:
    add = parser.add_argument
    add("--log-level", type=log_level, choices=["debug", "info", "warning", "error", "critical"], default="info")
    add("--log-format", choices=["text", "json"], default="text")
    add("--dry-run", action="store_true", help="list every flag that would be refused, and start nothing")
    add("--config", metavar="FILE", help="a YAML file of flags; the command line wins")


def add_worker(parser: Parser, model: str | None) -> None:
    add_model(parser, model)
    add_memory(parser)
    add_speculation(parser)
    add = parser.add_argument_group("planning, with --dry-run").add_argument
    add(
        "--device-memory",
        type=memory_size,
        metavar="SIZE",
        help="of one GPU, as in 80GiB; plans from config.json alone",
    )
    add("--prompt-tokens", type=token_count, help=f"of the prompt whose transfer is sized (default: {PLANNED_PROMPT})")
    add = parser.add_argument_group("transfer").add_argument
    add(
        "--disaggregation-transfer-backend",
        choices=["nixl", "ucx", "mooncake", "libfabric", "zmq"],
        help="(default: nixl, else zmq)",
    )
    add("--disaggregation-ib-device", help="a name, a comma list, or a JSON map by GPU, or its file")
    add(
        "--disaggregation-transfer-timeout",
        type=seconds,
        help=f"seconds that a KV transfer may make no progress (default: {TransferConfig().timeout:g})",
    )


def add_model(parser: Parser, model: str | None) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model-path", "--model", default=model, required=not model, help="a folder or a hub name")
    add("--tokenizer-path", help="(default: the model)")
    add("--revision")
    add("--download-dir")
    add("--trust-remote-code", action="store_true", help="no effect: a model's own code is never run")
    add("--dtype", choices=["auto", "bfloat16", "float16", "float32", *DTYPE_ALIASES], default="auto")
    add(
        "--quantization",
        choices=QUANTIZATIONS,
        metavar="NAME",
        help="int8, int4 or fp8, for a 16-bit checkpoint; a quantised one needs no flag",
    )
    add("--kv-cache-dtype", choices=["auto", "fp8_e4m3", "bfloat16", "bf16"], default="auto", help="(default: --dtype)")
    add("--context-length", type=token_count, help="(default: the model's)")
    add("--json-model-override-args", type=json_object, default="", metavar="JSON", help="merged into config.json")
    add("--language-model-only", "--disable-multimodal", action="store_true", help="load no vision tower")
    add(
        "--mm-process-config",
        type=image_settings,
        default="",
        metavar="JSON",
        help='merged into the image processor\'s settings, as in {"image": {"max_pixels": 1048576}}',
    )
    add("--served-model-name")
    add("--chat-template", metavar="FILE", help="a Jinja file")
    add("--tool-call-parser", choices=["auto", *FORMATS], help="(default: from the chat template)")
    add(
        "--reasoning-parser",
        choices=[*_THINK_PARSERS.split(), *OTHER_REASONING_PARSERS],
        metavar="NAME",
        help="(default: from the chat template)",
    )
    add("--load-format", choices=["auto", "safetensors", "dummy"], default="auto")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: cuda where there is a GPU)")
    add("--base-gpu-id", type=number(int, 0), default=0, help="the GPU of the first rank on this host")
    add("--tp-size", "--tp", "--tensor-parallel-size", type=number(int, 1, 64), default=1, help="ranks in a worker")
    add(
        "--ep-size",
        "--ep",
        "--expert-parallel-size",
        type=number(int, 1, 64),
        default=1,
        help="groups of those ranks, each with its share of whole experts",
    )
    add("--nnodes", type=number(int, 1, 64), default=1, help="the hosts that a worker's ranks are spread over")
    add("--node-rank", type=number(int, 0), default=0, help="which of them this is; node 0 serves")
    add("--dist-init-addr", "--nccl-init-addr", metavar="HOST:PORT", help="where node 0 listens for the others")
    add("--dist-timeout", type=seconds, help=f"seconds to wait for the other nodes (default: {DIST_TIMEOUT})")
    add("--threads", type=number(int, 1, 1024), help="of a CPU worker (default: one for each core)")
    add("--watchdog-timeout", type=seconds, default=300, help="seconds that one step may take")


def add_memory(parser: Parser) -> None:
    scheduler = SchedulerConfig()
    add = parser.add_argument_group("memory and scheduling").add_argument
    add(
        "--mem-fraction-static",
        type=number(float, 0.001, 1),
        help="of a GPU, for weights and KV (default: 0.85); of free host memory, for KV (0.25)",
    )
    add("--max-total-tokens", type=token_count, help="the KV pool's size, instead of a fraction")
    add("--page-size", type=number(int, 1, 4096), default=scheduler.page_size, help=DEFAULT_HELP)
    add("--max-running-requests", type=count, default=scheduler.max_running, help=DEFAULT_HELP)
    add("--chunked-prefill-size", type=chunk_size, help="-1 for none (default: 2048 on a GPU, 512 on CPU)")
    add("--max-prefill-tokens", type=token_count, help="a ceiling for --chunked-prefill-size")
    add("--disable-radix-cache", action="store_true", help="no prefix cache")
    add("--enable-hierarchical-cache", action="store_true", help="keep a GPU's cached pages in host memory too")
    add("--hicache-storage-dir", metavar="DIR", help="and in this folder, which workers may share; CPU needs only this")
    add(
        "--hicache-size",
        type=number(float, 0, 1e9),
        help="GB for each tier (default: twice the pool for host memory; 100 for the folder, or half its disk)",
    )
    add("--disable-overlap-schedule", action="store_true", help="read each step before scheduling the next")
    add("--cuda-graph-max-bs", "--cuda-graph-max-bs-decode", type=count, help="the largest batch to capture")
    add("--cuda-graph-bs", "--cuda-graph-bs-decode", type=count, nargs="+", help="the batch sizes to capture")
    add("--disable-cuda-graph", "--disable-decode-cuda-graph", action="store_true", help="run every step eagerly")
    add("--disable-prefill-cuda-graph", action="store_true", help="run steps with prompt tokens eagerly")
    add("--disable-custom-all-reduce", action="store_true", help="NCCL for every all-reduce")


def add_speculation(parser: Parser) -> None:
    group = parser.add_argument_group("speculation")

    def add(*names: str, **options: Any) -> None:
        options.setdefault("metavar", "N")
        group.add_argument(*(f"--speculative-{name}" for name in names), **options)

    add(
        "algorithm",
        type=str.upper,
        metavar="NAME",
        help=f"NONE, NGRAM, {', '.join(DRAFT_ALGORITHMS)}, or one of those fused with n-grams, as in MTP,NGRAM "
        "(default: what the draft is; with no draft, MTP if the checkpoint has that layer, else NGRAM)",
    )
    add("draft-model-path", "draft-model", metavar="PATH")
    add("draft-model-revision", metavar="REVISION")
    add(
        "draft-model-quantization",
        choices=QUANTIZATIONS,
        metavar="NAME",
        help="as --quantization; with no draft path, for the layer that MTP asks for, or else for a copy of the target",
    )
    add("num-steps", type=count, help="the depth of a draft model's tree")
    add("eagle-topk", type=count, help="the nodes that it follows at each depth")
    add("num-draft-tokens", type=count_or_table, help="a tree's nodes, with the root; for NGRAM, also as 0-1|10,2-3|6")
    add("token-map", metavar="FILE", help="the target's token ids that a head, MTP layer or block drafter may draft")
    add("dflash-block-size", type=number(int, 2, 64), help="SGLang's way to give DFLASH --speculative-num-steps N - 1")
    add("dspark-block-size", type=number(int, 1, 63), help="SGLang's way to give DSPARK --speculative-num-steps N")
    group.add_argument(
        "--speculative-adaptive",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="verify only the draft tokens that are likely to pay",
    )
    ngram = NgramConfig()
    add("ngram-min-match-window-size", type=count_or_table, help=f"also by batch size (default: {ngram.min_window})")
    add("ngram-max-match-window-size", type=count, help=f"(default: {ngram.max_window}, or what the trie holds)")
    add("ngram-min-bfs-breadth", type=number(int, 1, 64), default=ngram.min_breadth, help=DEFAULT_HELP)
    add("ngram-max-bfs-breadth", type=number(int, 1, 64), default=ngram.max_breadth, help=DEFAULT_HELP)
    add(
        "ngram-match-type",
        type=str.upper,
        choices=["BFS", "PROB"],
        default=ngram.match_type,
        metavar=None,
        help=DEFAULT_HELP,
    )
    add("ngram-branch-length", "ngram-max-trie-depth", type=number(int, 2, 256), default=ngram.depth, help=DEFAULT_HELP)
    add("ngram-capacity", type=count, default=ngram.capacity, help=DEFAULT_HELP)
