"""bench, doctor, --dry-run and traces."""

import http.server
import json
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pdspec.bench import prompts, report
from pdspec.bench.load import Result
from pdspec.core.errors import ConfigError
from pdspec.launch.cli import main
from tests.support.client import wait_until
from tests.support.cluster import PLAIN, colocated, split
from tests.support.processes import HAS_NIXL, Process


def test_bench_compares_endpoints_and_writes_figures_and_a_plot(tiny, tmp_path, capsys):
    with split(tiny, "--no-speculative-adaptive") as fast, colocated(tiny, PLAIN) as plain:
        common = (
            f"bench --url a={fast.url} b={plain.url}/v1 --num-prompts 4 --prompt-words 9 --ignore-eos --max-tokens 60"
        )
        assert main(f"{common} --concurrency 1 4 --output {tmp_path}/out.json --plot {tmp_path}/plot.png".split()) == 0
        assert main(f"{common} --rate 50 --max-tokens 9999".split()) == 1
    runs, output = json.loads((tmp_path / "out.json").read_text())["runs"], capsys.readouterr()
    assert [(run["endpoint"], run["failed"], run["tokens_a_step"] > 1) for run in runs] == [("a", 0, True)] * 2 + [
        ("b", 0, False)
    ] * 2
    assert "4 at once" in output.out and "max_tokens: is 9999" in output.err and "8 requests failed" in output.err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_mixes_lengths_at_concurrency_64_and_leaves_no_page_held(tiny):
    command = "bench --concurrency 64 --num-prompts 96 --prompt-words 50 --max-tokens 16 --ignore-eos"
    with split(tiny) as cluster:
        requests = []
        serve = cluster.frontend.dispatcher.serve

        def watched(model, journey):
            requests.append(journey.request)
            return serve(model, journey)

        cluster.frontend.dispatcher.serve = watched
        assert main(f"{command} --url {cluster.url} --random-range-ratio 0.1".split()) == 0
        cluster.wait_idle()
    lengths = [request.prompt_len for request in requests[1:]]
    assert len(lengths) == 96
    assert max(lengths) > 3 * min(lengths)
    assert {request.sampling.max_new_tokens for request in requests} == set(range(1, 17))


def test_bench_says_when_its_flags_cannot_do_what_they_ask(tiny, capsys):
    assert main(["bench", "--data", "prompts.jsonl", "--random-range-ratio", "0.5"]) == 2
    assert "cannot go with --data" in capsys.readouterr().err
    with colocated(tiny, PLAIN) as server:
        assert main(f"bench --url {server.url} --concurrency 64 --num-prompts 2 --prompt-words 2".split()) == 0
    assert "--concurrency 64 is never reached" in capsys.readouterr().err


def test_the_figures():
    right, wrong = prompts.Prompt("", 1200), prompts.Prompt("", 3)
    results = [
        Result(right, 0, [1, 1.5, 3], "so 1,200.", 10, 5, tokens=5, steps=2),
        Result(wrong, 0, [4, 4.1], "4", 30, 0, tokens=2, steps=1),
        Result(wrong, 0, error="lost"),
    ]
    figures = report.summarise(results, 10, first_limit_ms=2000, each_limit_ms=600)
    expected = {"failed": 1, "output_tok_s": 0.7, "goodput_req_s": 0.1, "ttft_p99_ms": 4000, "tpot_p50_ms": 100}
    expected |= {
        "gap_p50_ms": 500,
        "gap_p99_ms": 1500,
        "tokens_a_step": 5 / 3,
        "accuracy": 1 / 3,
        "prompt_tok_s_per_request": 8,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_bench_reads_each_kind_of_data(tmp_path):
    records = [
        {"turns": ["a"]},
        {"question": "b", "answer": "2 + 2\n#### 4"},
        {"conversations": [{"from": "human", "value": "c"}]},
    ]
    file = tmp_path / "data"
    for text in (json.dumps(records, indent=1), "\ufeff" + "\r\n\r\n".join(map(json.dumps, records))):
        file.write_text(text)
        assert prompts.read(file) == [prompts.Prompt("a"), prompts.Prompt("b", 4), prompts.Prompt("c")]
    file.write_text('{"turns": ["a"]}\n{"other": 1}')
    with pytest.raises(ConfigError, match="line 2"):
        prompts.read(file)


def test_doctor_measures_each_transport():
    output = subprocess.run([sys.executable, "-m", "pdspec", "doctor"], text=True, capture_output=True).stdout
    assert "C++" in output and "all passed the launch check" in output
    assert output.count("GB/s") >= 1 + 2 * HAS_NIXL


def test_a_dry_run_lists_every_refusal_and_starts_nothing(tmp_path, capsys):
    (tmp_path / "flags.yaml").write_text("page_size: 8\nenable-lora: true\n")
    line = (
        "serve --dry-run --model nowhere --tp 2 --quantization fp8 --dtype int4 --enable-dp-attention --config "
        f"{tmp_path}/flags.yaml"
    )
    assert main(f"{line} --speculative-algorithm EAGLE".split()) == 2
    refusals = capsys.readouterr().out.splitlines()
    named = ["enable-lora", "--quantization", "--dtype", "--enable-dp-attention", "--speculative-draft-model-path"]
    assert all(name in refusal for name, refusal in zip(named, refusals, strict=True))
    assert main(["serve", "--dry-run", "--model", "nowhere", "--device", "cuda"]) == 0


def test_one_trace_spans_all_three_processes(tiny):
    spans = {}

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            for group in ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            ).resource_spans:
                service = next(a.value.string_value for a in group.resource.attributes if a.key == "service.name")
                spans[service] = group.scope_spans[0].spans[0]
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        with Process(
            f"pdspec up --model {tiny} {PLAIN} --max-total-tokens 512 --otlp-traces-endpoint {endpoint}"
        ) as cluster:
            cluster.wait_whole().headers["traceparent"] = f"00-{'ab' * 16}-{'cd' * 8}-01"
            cluster.ids("Hello")
            wait_until(lambda: len(spans) == 3)
        collector.shutdown()
    assert {span.trace_id.hex() for span in spans.values()} == {"ab" * 16}
    assert (
        spans["pdspec-prefill"].parent_span_id
        == spans["pdspec-decode"].parent_span_id
        == spans["pdspec-balancer"].span_id
    )
