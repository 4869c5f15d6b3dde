import dataclasses
import logging

import pytest

from pdspec.balancer.placement import POLICIES
from pdspec.core.config import BatchTable, TreeShape
from pdspec.core.errors import ConfigError
from pdspec.core.step import Phase
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch import flags
from pdspec.launch.cli import main
from pdspec.launch.config_file import expand_config
from pdspec.launch.http import bind
from pdspec.launch.lb import worker_urls
from pdspec.launch.settings import engine_config, note_idle_flags
from pdspec.runner.load import load_runner
from tests.support import tape
from tests.support.cluster import PLAIN, make_config, split


def parse(line):
    parser = flags.serve_parser()
    problems = []
    argv = expand_config(parser, line.split(), problems)
    if problems:
        raise ConfigError(*problems)
    return parser.parse_args(argv)


def test_sglang_names_and_aliases():
    config = engine_config(
        parse(
            "--model m --tp 1 --dtype half --chunked-prefill-size -1 --disaggregation-transfer-backend mooncake "
            "--speculative-ngram-max-trie-depth 20 --speculative-num-draft-tokens 0-1|10,2-3|20 "
            '--base-gpu-id 1 --disaggregation-ib-device {"0":"a","1":"b,c"}'
        ),
        "decode",
    )
    assert (config.dtype, config.transfer.backend, config.transfer.rdma_devices) == ("float16", "nixl", ("b", "c"))
    assert config.scheduler.chunk_size > 10**9
    assert config.speculation.ngram.depth == 20
    assert config.speculation.ngram.nodes_by_batch == BatchTable(((0, 1, 10), (2, 3, 20)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("flag", ["--ep-size", "--ep", "--expert-parallel-size"])
def test_the_expert_parallel_size_divides_the_ranks(flag, device):
    line = f"--model m --device {device} --tp 6 {flag}"
    assert engine_config(parse(f"{line} 3"), "decode").device.ep_size == 3
    with pytest.raises(ConfigError, match=r"--ep-size 4 does not divide --tp-size 6.*use --ep-size 1 or 2 or 3 or 6"):
        engine_config(parse(f"{line} 4"), "decode")


def test_the_transfer_timeout(caplog):
    assert engine_config(parse("--model m"), "decode").transfer.timeout == 20
    args = parse("--model m --disaggregation-transfer-timeout 2.5")
    assert engine_config(args, "decode").transfer.timeout == 2.5
    with caplog.at_level(logging.INFO, "pdspec"):
        note_idle_flags(args, engine_config(args, "null"))
    assert caplog.messages == ["No effect, as a colocated server moves no KV: --disaggregation-transfer-timeout"]


def test_a_tree_is_no_larger_than_its_steps_can_fill():
    assert TreeShape(steps=3, topk=1, nodes=16).num_draft_tokens == 3


def test_flags_that_cannot_matter_get_one_log_line(caplog):
    args = parse("--model m --cuda-graph-max-bs-decode 8 --disable-cuda-graph")
    with caplog.at_level(logging.INFO, "pdspec"):
        note_idle_flags(args, engine_config(args, "null"))
    assert caplog.messages == ["No effect, as this is a CPU worker: --cuda-graph-max-bs, --disable-cuda-graph"]


def test_the_newer_routers_form():
    args = flags.lb_parser().parse_args(
        "--pd-disaggregation --prefill http://a:1 8998 --prefill http://b:1/ http://c:1 --decode http://d:1".split()  # noqa: SIM905
    )
    assert worker_urls(args.prefill, "--prefill") == ["http://a:1", "http://b:1", "http://c:1"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("serve", "--model-path"),
        ("sevre", "sevre"),
        ("serve --model ./nowhere", "./nowhere"),
        ("serve --model {m} --enable-lora", "--enable-lora"),
        ("serve --model {m} --page-size 0", "--page-size"),
        ("serve --model {m} --mem-fraction-static nan", "--mem-fraction-static"),
        ("serve --model {m} --device npu", "--device npu: pdspec does not have"),
        ("serve --model {m} --device gpu", "--device: invalid choice"),
        ("serve --model {m} --context-length 513", "--context-length"),
        ("serve --model {m} --max-total-tokens 3", "--max-total-tokens"),
        ("serve --model {m} --max-total-tokens 999999999999", "--max-total-tokens"),
        ("serve --model {m} --chat-template nowhere.jinja", "--chat-template"),
        ("serve --model {m} --disaggregation-ib-device mlx5_none", "mlx5_none"),
        ("serve --model {m} --disaggregation-transfer-timeout 0", "--disaggregation-transfer-timeout"),
        ("serve --model {m} --speculative-algorithm MEDUSA", "MEDUSA"),
        ("serve --model {m} --speculative-algorithm STANDALONE", "--speculative-draft-model-path"),
        ("serve --model {m} --speculative-num-draft-tokens 65", "64"),
        ("serve --model {m} --speculative-num-draft-tokens 1-3|4,3|2", "overlaps"),
        ("serve --model {m} --speculative-draft-model {m} --speculative-eagle-topk 33", "topk"),
        ("serve --model {m} --speculative-ngram-capacity 18", "--speculative-ngram-capacity"),
        ("serve --model {m} --speculative-ngram-min-match-window-size 13", "min-match-window-size"),
        ("up --model {m} --decode 0", "--decode"),
        ("lb --prefill localhost:30000 --decode http://127.0.0.1:1", "localhost:30000"),
    ],
)
def test_a_bad_launch_is_refused_by_name(tiny, capsys, line, named):
    assert main([*line.format(m=tiny).split(), "--port", "0"]) == 2
    assert named in capsys.readouterr().err


def test_a_taken_port_is_named(tiny, capsys):
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        assert main(["up", "--model", tiny, "--port", str(taken.getsockname()[1])]) == 2
        assert f"cannot listen on 127.0.0.1:{taken.getsockname()[1]}" in capsys.readouterr().err


CONFIG = """# a worker
model_path: m
page-size: 8
api-key: 007
revision:
disable-radix-cache: true
trust-remote-code: False
speculative-adaptive: false
cuda-graph-bs: [1, 2]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    given = "--model m --api-key 007 --disable-radix-cache --no-speculative-adaptive --cuda-graph-bs 1 2 --page-size 4"
    assert parse(f"--page-size 4 --config {tmp_path}/c.yaml") == parse(given)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("page_sise: 8", "page_sise"),
        ("- a", "flag: value"),
        ("a: [", "cannot read"),
        ("port: 1\nport: 2", "twice"),
        ("disable-radix-cache: maybe", "maybe"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(tmp_path, text, named):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=named):
        parse(f"--model m --config {tmp_path}/c.yaml")


@pytest.mark.parametrize(
    ("line", "chunk_size"),
    [
        ("--chunked-prefill-size -1 --max-prefill-tokens 16Ki", 16384),
        ("--max-prefill-tokens 100", 100),
        ("--chunked-prefill-size 1.5k --max-prefill-tokens 16k", 1500),
    ],
)
def test_max_prefill_tokens_bounds_the_chunk(line, chunk_size):
    assert engine_config(parse(f"--model m {line}"), "prefill").scheduler.chunk_size == chunk_size


def test_a_shallow_trie_needs_no_second_flag():
    config = engine_config(parse("--model m --speculative-ngram-max-trie-depth 8"), "decode")
    assert config.speculation.ngram.max_window == 7


def test_the_newer_names_for_graphs(tiny):
    def device(line):
        return engine_config(parse(f"--model m --device cuda {line}"), "decode").device

    assert device("--disable-decode-cuda-graph").graph_sizes == ()
    on_cpu = dataclasses.replace(device("--cuda-graph-bs-decode 2 --disable-prefill-cuda-graph"), kind="cpu")
    config = dataclasses.replace(make_config(tiny, PLAIN), device=on_cpu)
    loaded = load_runner(config, ReferenceKernels(), record=tape.record)
    assert {(shape.phase, shape.requests) for shape in loaded.runner.graphs.shapes} == {(Phase.DECODE, 2)}


def test_each_role_follows_its_own_policy(tiny, monkeypatch):
    asked = set()

    def spy(name):
        def choose(clients, keys, images):
            asked.add((name, clients[0].info.role))
            return clients[0]

        return lambda: choose

    for name in POLICIES:
        monkeypatch.setitem(POLICIES, name, spy(name))
    with split(tiny, PLAIN, balancer="--prefill-policy random --decode-policy round_robin") as cluster:
        cluster.ids("Hello", 1)  # only prefill runs this one
        cluster.ids("Hello", 4)
    assert asked == {("random", "prefill"), ("round_robin", "decode")}
