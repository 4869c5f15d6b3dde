"""Each command's flags."""

import argparse

from pdspec.core.worker import COLOCATED, DECODE, PREFILL
from pdspec.launch.flag_groups import (
    DEFAULT_HELP,
    add_memory,
    add_model,
    add_placement,
    add_process,
    add_server,
    add_speculation,
    add_worker,
)
from pdspec.launch.flag_values import count, number, port, seconds
from pdspec.launch.parser import Parser
from pdspec.launch.sglang_flags import ROUTER, SERVER

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def serve_parser() -> Parser:
    parser = Parser("serve", "One worker. Without --disaggregation-mode, a complete server.", SERVER)
    add_server(parser, default_port=30000)
    add_worker(parser, model=None)
    add = parser.add_argument_group("role").add_argument
    add("--disaggregation-mode", choices=[COLOCATED, PREFILL, DECODE], default=COLOCATED)
    add("--disaggregation-bootstrap-port", type=port, help="a prefill worker's gRPC port (default: any free port)")
    add("--supervised-socket", type=int, help=argparse.SUPPRESS)  # a descriptor from `pdspec up`
    placement = Parser("", "")
    add_placement(placement)
    parser.set_defaults(**vars(placement.parse_args([])))  # it is its own balancer
    return parser


def up_parser() -> Parser:
    parser = Parser("up", "A complete cluster: a balancer, and prefill and decode workers.", SERVER, ROUTER)
    parser.add_argument("--prefill", type=count, default=1, metavar="N", help="prefill workers (default: 1)")
    parser.add_argument("--decode", type=count, default=1, metavar="N", help="decode workers (default: 1)")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="run the workers on this Ray cluster, or `auto`")
    add_server(parser, default_port=8000)
    add_placement(parser)
    add_worker(parser, model=DEFAULT_MODEL)
    return parser


def lb_parser() -> Parser:
    parser = Parser("lb", "The balancer. It learns the model from its workers.", ROUTER)
    for role in (PREFILL, DECODE):
        parser.add_argument(
            f"--{role}",
            nargs="+",
            action="extend",
            default=[],
            metavar="URL",
            help="repeatable; a DNS name is all its addresses",
        )
    parser.add_argument("--worker-urls", nargs="*", action="extend", default=[], metavar="URL", help="of any role")
    parser.add_argument("--pd-disaggregation", "--mini-lb", action="store_true", help="always so")
    add_server(parser, default_port=8000)
    add_placement(parser)
    return parser


def chat_parser() -> Parser:
    parser = Parser("chat", "Chats with a server from the terminal, and shows speed and acceptance.")
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help=DEFAULT_HELP)
    add("--api-key", help="(default: $PDSPEC_API_KEY)")
    add("--system", help="a system message")
    add("--temperature", type=number(float, 0, 100), help="(default: the model's)")
    add("--max-tokens", type=count, default=512, help="of each response (default: %(default)s)")
    add_process(parser)
    return parser


def bench_parser() -> Parser:
    parser = Parser("bench", "Measures OpenAI-compatible endpoints, side by side.")
    add = parser.add_argument
    add("--url", nargs="+", default=["http://127.0.0.1:8000"], metavar="[NAME=]URL", help=DEFAULT_HELP)
    add("--model", help="(default: the first that an endpoint lists)")
    add("--api-key", help="(default: $PDSPEC_API_KEY)")
    add("--data", metavar="FILE", help="Spec-Bench, GSM8K or ShareGPT records (default: synthetic prompts)")
    add("--synthetic", choices=["random", "copy"], default="random", help=DEFAULT_HELP)
    add("--prompt-words", type=count, default=128, help=f"of a synthetic prompt {DEFAULT_HELP}")
    add(
        "--random-range-ratio",
        type=number(float, 0, 1),
        default=1.0,
        help=f"shortest length over longest {DEFAULT_HELP}",
    )
    add("--num-prompts", type=count, default=16, help=f"at each load {DEFAULT_HELP}")
    add_load = parser.add_mutually_exclusive_group().add_argument
    add_load("--concurrency", type=count, nargs="+", default=[1], help=DEFAULT_HELP)
    add_load("--rate", type=seconds, nargs="+", help="requests a second, as a Poisson process")
    add("--max-tokens", type=count, default=128, help=DEFAULT_HELP)
    add("--temperature", type=number(float, 0, 100), default=0.0, help=DEFAULT_HELP)
    add("--ignore-eos", action="store_true")
    add("--ttft-limit", type=seconds, default=2000.0, help=f"time to first token in ms, for goodput {DEFAULT_HELP}")
    add("--tpot-limit", type=seconds, default=100.0, help=f"ms for each later token, for goodput {DEFAULT_HELP}")
    add("--seed", type=int, default=0)
    add("--output", metavar="FILE", help="for the figures, as JSON")
    add("--plot", metavar="FILE", help="for latency against throughput")
    add_process(parser)
    return parser


def doctor_parser() -> Parser:
    parser = Parser("doctor", "Checks this machine's devices, kernels and transports, and says what to fix.")
    add_process(parser)
    return parser


def check_draft_parser() -> Parser:
    parser = Parser("check-draft", "Says what a draft checkpoint is, and whether its tokens are accepted.", SERVER)
    add = parser.add_argument
    add("--data", metavar="FILE", help="prompts to try, as JSON lines or a list (default: a few of many kinds)")
    add("--samples", type=count, default=8, help="how many of them (default: %(default)s)")
    add("--max-new-tokens", type=number(int, 8), default=64, help=DEFAULT_HELP)
    add(
        "--min-acceptance",
        type=number(float, 0, 1),
        default=0.2,
        help="of the first draft token (default: %(default)s)",
    )
    _add_tool(parser)
    return parser


def train_draft_parser() -> Parser:
    parser = Parser("train-draft", "Trains a draft model on a target's own responses.", SERVER)
    add = parser.add_argument
    add("--data", metavar="FILE", required=True, help="prompts or conversations, as JSON lines or a list")
    add("--output", metavar="FOLDER", required=True, help="for the draft; give the same one again to resume")
    add("--algorithm", type=str.upper, choices=("EAGLE3", "DFLASH", "DSPARK"), default="EAGLE3", help=DEFAULT_HELP)
    add("--samples", type=number(int, 2), help="use only the first so many prompts")
    add("--max-new-tokens", type=number(int, 8), default=256, help=f"of each response {DEFAULT_HELP}")
    add("--temperature", type=number(float, 0, 100), default=0.0, help=f"of the responses {DEFAULT_HELP}")
    add("--epochs", type=count, default=4, help=DEFAULT_HELP)
    add("--learning-rate", type=number(float, 1e-9, 1), help="(default: 1 / the target's hidden size)")
    add("--batch-tokens", type=count, default=512, help=f"response tokens in each update {DEFAULT_HELP}")
    add("--unroll", type=number(int, 1, 16), help="the depth trained (default: 3 for EAGLE3, and otherwise 7)")
    add("--draft-layers", type=number(int, 1, 16), help="for DFLASH and DSPARK (default: 1 to 5, by the target's)")
    add("--draft-vocab-size", type=number(int, 64), default=32000, help=f"at most {DEFAULT_HELP}")
    add("--keep-answers", action="store_true", help="keep the responses and hidden states, to train again")
    _add_tool(parser, speculation=False)
    return parser


def _add_tool(parser: Parser, speculation: bool = True) -> None:
    """The flags of a command that runs an engine but serves nothing."""
    add_process(parser)
    add_model(parser, model=None)
    add_memory(parser)
    if speculation:
        add_speculation(parser)
    # An engine's config reads every worker flag, so the rest take a worker's defaults.
    defaults = vars(serve_parser().parse_args(["--model="]))
    parser.set_defaults(**{name: value for name, value in defaults.items() if parser.get_default(name) is None})
