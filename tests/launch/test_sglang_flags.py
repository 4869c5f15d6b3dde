"""SGLang's launch lines: each flag is honoured, noted as idle, or refused for a feature that the manual lists."""

import logging
import re
from pathlib import Path

import pytest

from pdspec.core.errors import ConfigError
from pdspec.launch import flags, sglang_flags
from pdspec.launch.cli import main
from pdspec.launch.settings import balancer_config, engine_config
from pdspec.launch.up import _worker_flags

MANUAL = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text()
# Each row of the tables of absent features: its name, and its examples.
LISTED = dict(re.findall(r"^\| (.+?) \| (`--.+?) \|", MANUAL.partition("## Absent features")[2], re.MULTILINE))

DATA = "data-parallel attention"
EXPERTS = "all-to-all backends for experts, such as DeepEP"
KERNELS = "a choice of kernels or of grammar backend"
DRAFTERS = "the DFLY, UNO and CLOVER drafters"
SCHEMES = "other schemes of quantisation"
MTP_LAYERS = "a different MTP layer for each depth"
ASCEND = {KERNELS, EXPERTS, "devices other than CPUs and NVIDIA GPUs", "the Ascend, MoRI and test transports"}

SERVE = "serve --model owner/target"
PREFILL = f"{SERVE} --disaggregation-mode prefill"
DECODE = f"{SERVE} --disaggregation-mode decode"
ROUTER = "lb --pd-disaggregation --prefill http://127.0.0.1:1 --decode http://127.0.0.1:2 --host 127.0.0.1 --port 3"
IB = "--disaggregation-ib-device mlx5_0"
NIXL = "--disaggregation-transfer-backend nixl"
WIDE = (
    "--trust-remote-code --dist-init-addr 127.0.0.1:5 --nnodes 2 --tp-size 16 --attn-dp-size 8 "
    "--moe-a2a-backend deepep --mem-fraction-static 0.8"
)
NPU = (
    "--device npu --attention-backend ascend --disaggregation-transfer-backend ascend --tp-size 8 --nnodes 1 "
    "--node-rank 0 --max-running-requests 16 --moe-a2a-backend deepep --deepep-mode normal --trust-remote-code"
)
NPU_MTP = "--quantization modelslim --attn-dp-size 8 --disable-shared-experts-fusion --context-length 8192"
SMALL = "--mem-fraction-static 0.7 --cuda-graph-max-bs-decode 8 --log-level warning"


def spec(algorithm, steps, topk, tokens, draft="--speculative-draft-model-path owner/draft"):
    tree = f"--speculative-num-steps {steps} --speculative-eagle-topk {topk} --speculative-num-draft-tokens {tokens}"
    return f"--speculative-algorithm {algorithm} {tree} {draft}"


# The combinations of flags on SGLang's pages about the split and about speculation, and what each is refused for.
LINES = {
    f"{PREFILL} --port 1 {IB}": set(),
    f"{DECODE} --port 2 --base-gpu-id 1 {IB}": set(),
    f"{PREFILL} --port 1 {NIXL}": set(),
    f"{DECODE} --port 2 --base-gpu-id 1 {NIXL}": set(),
    f"{PREFILL} --tp 4 --trust-remote-code {IB},mlx5_1": set(),
    f"{DECODE} --tp 4 --attn-dp-size 4 --trust-remote-code {IB},mlx5_1": {DATA},
    f"{PREFILL} {WIDE} --node-rank 0 {IB}": {DATA, EXPERTS},
    f"{DECODE} {WIDE} --node-rank 1 --max-running-requests 128 {IB}": {DATA, EXPERTS},
    f"{PREFILL} {WIDE} --node-rank 1 {NIXL}": {DATA, EXPERTS},
    f"{DECODE} {WIDE} --node-rank 0 --max-running-requests 128 {NIXL}": {DATA, EXPERTS},
    f"{PREFILL} {NPU} --chunked-prefill-size -1 --disaggregation-bootstrap-port 4 --base-gpu-id 0 "
    "--disable-radix-cache --disable-cuda-graph": ASCEND,
    f"{DECODE} {NPU} {spec('EAGLE', 3, 1, 4, '')} --cuda-graph-bs-decode 1 2 4 --enable-multi-layer-eagle "
    "--speculative-draft-model-quantization unquant": {*ASCEND, MTP_LAYERS},
    f"{PREFILL} {NPU} {NPU_MTP} {spec('NEXTN', 1, 1, 2, '')} --chunked-prefill-size -1 --max-prefill-tokens 10240 "
    "--dtype bfloat16": {*ASCEND, DATA, SCHEMES},
    f"{DECODE} {NPU} {NPU_MTP} {spec('NEXTN', 3, 1, 4, '')} --enable-dp-lm-head --watchdog-timeout 9000 "
    "--tokenizer-worker-num 4 --load-balance-method round_robin": {*ASCEND, DATA, SCHEMES},
    f"{DECODE} --tp 16 --ep 16 --nnodes 2 --node-rank 1 --dist-init-addr [fd00::1]:5 --dist-timeout 3600": set(),
    f"{SERVE} --quantization mxfp4 --nnodes 1 --node-rank 0 --moe-a2a-backend none --moe-runner-backend auto": set(),
    ROUTER: set(),
    f"{ROUTER} --health-check-interval-secs 3600 --mini-lb": set(),
    "lb --pd-disaggregation --prefill 127.0.0.1:1 --decode 127.0.0.1:2 --health-check-interval-secs 3600": {
        "worker addresses other than http:// and https:// URLs"
    },
    f"{SERVE} {spec('EAGLE', 3, 4, 16)} {SMALL}": set(),
    f"{SERVE} {spec('EAGLE', 3, 4, 16)} --enable-torch-compile --torch-compile-max-bs 8": {"torch.compile"},
    f"{SERVE} {spec('EAGLE', 3, 4, 16)} {SMALL} --speculative-token-map owner/maps/map.pt --dtype float16": set(),
    f"{SERVE} {spec('EAGLE', 3, 1, 4)} {SMALL} --max-running-requests 4": set(),
    f"{SERVE} {spec('EAGLE', 3, 1, 4)} --speculative-adaptive": set(),
    f"{SERVE} {spec('EAGLE3', 3, 4, 16)} {SMALL} --dtype float16": set(),
    f"{SERVE} {spec('EAGLE', 1, 1, 2, '')} {SMALL} --trust-remote-code": set(),
    f"{SERVE} {spec('UNO', 1, 1, 8, '--uno-lora-path owner/uno')} --attention-backend fa3 --tp 1": {DRAFTERS, KERNELS},
    f"{SERVE} {spec('UNO', 7, 32, 8, '--uno-lora-path owner/uno')} --attention-backend fa3": {DRAFTERS, KERNELS},
    f"{SERVE} --speculative-algorithm DFLASH --speculative-draft-model-path owner/draft": set(),
    f"{SERVE} {spec('DSPARK', 1, 1, 6)} --speculative-dspark-block-size 5": set(),
    f"{SERVE} --speculative-algorithm DFLASH --speculative-draft-model owner/draft --attention-backend fa3": {KERNELS},
    f"{SERVE} --speculative-algorithm CLOVER --cuda-graph-bs-decode 1 2 4": {DRAFTERS},
    f"{SERVE} {spec('STANDALONE', 4, 2, 7)} {SMALL}": set(),
    f"{SERVE} {spec('STANDALONE', 4, 1, 5)} {SMALL}": set(),
    f"{SERVE} --speculative-algorithm NGRAM --speculative-num-draft-tokens 16 "
    f"--speculative-ngram-max-bfs-breadth 10 {SMALL}": set(),
}


def refused_for(line, capsys):
    """The listed feature that each of a dry run's refusals names, or else the refusal."""
    status = main([*line.split(), "--dry-run"])
    refusals = [each for each in capsys.readouterr().out.splitlines() if each.startswith("refused:")]
    assert status == (2 if refusals else 0)
    return {next((name for name in LISTED if f"does not have {name}" in each), each) for each in refusals}


def test_sglangs_own_lines_pass_or_are_refused_for_a_listed_feature(capsys):
    assert {line: refused_for(line, capsys) for line in LINES} == LINES


def test_the_manual_lists_exactly_the_features_that_a_refusal_can_name():
    alone = [value for value in vars(sglang_flags).values() if isinstance(value, sglang_flags.Absent)]
    features = [*alone, *sglang_flags.SERVER.absent, *sglang_flags.ROUTER.absent]
    assert {feature.name for feature in features} == set(LISTED)


def test_each_example_in_the_manual_is_refused_for_its_feature(capsys):
    of_router = MANUAL.partition("And of the router's")[2]
    for name, examples in LISTED.items():
        command = "lb" if name in of_router else SERVE
        for example in re.findall(r"`(--.+?)`", examples):
            assert refused_for(f"{command} {example}", capsys) == {name}, example


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("--speculative-algorithm DFLASH --speculative-dflash-block-size 8", 7),
        ("--speculative-algorithm DSPARK,NGRAM --speculative-dspark-block-size 8 --speculative-num-steps 1", 8),
        ("--speculative-dspark-block-size 5", 5),
        ("--speculative-algorithm EAGLE3 --speculative-dflash-block-size 8 --speculative-num-steps 2", 2),
    ],
)
def test_a_block_size_gives_the_depth(line, steps):
    args = flags.serve_parser().parse_args(f"--model m --speculative-draft-model-path d {line}".split())
    draft = engine_config(args, "decode").speculation.draft
    assert draft.tree.steps == steps
    assert draft.unset == ("topk", "nodes")


HARMLESS = (
    "--dp-size 1 --pp-size=1 --dist-init-addr any --fp8-gemm-backend auto --log-requests "
    "--skip-server-warmup --enable-cache-report --no-enable-tf32-matmul"
)


@pytest.mark.parametrize("command", ["serve", "up"])
def test_each_harmless_flag_is_logged_once_and_changes_nothing(command, caplog, capsys):
    with caplog.at_level(logging.INFO, "pdspec"):
        assert not refused_for(f"{command} --model m {HARMLESS} --reasoning-parser auto", capsys)
    for flag in [*re.findall(r"--[\w-]+", HARMLESS), "--reasoning-parser"]:
        assert sum(message.startswith("No effect") and flag in message for message in caplog.messages) == 1

    def config(line):
        return engine_config(getattr(flags, f"{command}_parser")().parse_args(line.split()), "decode")

    assert config(f"--model m {HARMLESS} --page-size 8") == config("--model m --page-size 8")


def test_a_launch_names_every_absent_feature_and_no_secret(capsys):
    assert main(["serve", "--model", "m", "--dp", "2", "--admin-api-key", "hunter2", "--device=npu"]) == 2
    error = capsys.readouterr().err
    assert error.count("does not have") == 3
    assert "hunter2" not in error


@pytest.mark.parametrize("make_parser", [flags.up_parser, flags.lb_parser])
def test_a_typing_mistake_still_reads_as_one(make_parser):
    parser = make_parser()
    for flag in parser._option_string_actions.keys() - {"-h"}:
        for mistake in (flag + "x", flag[:3] + "x" + flag[3:]):
            with pytest.raises(ConfigError, match="has no such flag; did you mean"):
                parser.parse_args([mistake])
    with pytest.raises(ConfigError, match="invalid choice"):
        parser.parse_args(["--policy", "buckett"])


def test_a_config_file_is_treated_as_the_command_line_is(tmp_path, capsys):
    file = tmp_path / "flags.yaml"
    line = f"{SERVE} --config {file}"
    file.write_text("dp_size: 1\nenable-lora: false\nlog-requests: true\nquantization:\npp-size: 2")
    assert refused_for(line, capsys) == {"pipeline parallelism"}
    assert not refused_for(f"{line} --pp-size 1", capsys)
    file.write_text("enable_lora: true\nlora-paths: [a, b]\ndevice: xpu")
    assert refused_for(line, capsys) == {"LoRA", "devices other than CPUs and NVIDIA GPUs"}
    file.write_text("page_sise: 8")
    assert refused_for(line, capsys).pop().endswith("did you mean --page-size?")


def test_up_gives_its_workers_only_their_own_flags():
    for_workers = ["--page-size", "8", "--cuda-graph-bs-decode", "1", "2", '--json-model-override-args={"a": 1}']
    for_balancer = (
        "--prefill 2 --allowed-origins http://a http://b --request-timeout-secs=5 --decode-policy random "
        "--timeout-keep-alive 9 --tls-key-path key --api-key secret --no-prefill-fallback --dp-size 1 "
        "--health-check-interval-secs 5"
    )
    argv = [*for_workers[:2], *for_balancer.split(), *for_workers[2:]]
    flags.up_parser().parse_args(argv)
    assert _worker_flags(argv) == for_workers


@pytest.mark.parametrize("make_parser", [flags.serve_parser, flags.up_parser, flags.lb_parser])
def test_the_listeners_flags_reach_its_config(make_parser):
    def config(*words):
        return balancer_config(make_parser().parse_args(["--model", "m", *words]))

    assert config().keep_alive_seconds > 600
    assert config().allowed_origins == ()
    assert config("--timeout-keep-alive", "5").keep_alive_seconds == 5
    assert config("--request-timeout-secs", "7").request_seconds == 7
    for words in (
        ["--allowed-origins", "HTTPS://A.example:443/", "http://[::1]:3000"],
        ["--cors-allowed-origins", "https://a.example,http://[::1]:3000"],
        ["--allowed-origins", '["https://a.example", "http://[::1]:3000"]'],
    ):
        assert config(*words).allowed_origins == ("https://a.example", "http://[::1]:3000")
    for bad in ("a.example", "https://a.example/app", "https://*.example", "https://me@a.example", "[1]", "[", ""):
        with pytest.raises(ConfigError, match="--allowed-origins"):
            config("--allowed-origins", bad)
