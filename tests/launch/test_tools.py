"""bench, doctor, --dry-run and traces."""

import http.server
import json
import subprocess
import sys
import threading
from itertools import combinations

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pdspec.bench import plot, prompts, report
from pdspec.bench.load import Result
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
        assert main(f"{common} --rate 50 --prompt-words 999".split()) == 1
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [run["endpoint"] for run in runs] == ["a", "a", "b", "b"]
    assert [run["failed"] for run in runs] == [0, 0, 0, 0]
    assert [run["tokens_a_step"] > 1 for run in runs] == [True, True, False, False]
    output = capsys.readouterr()
    assert "4 at once" in output.out
    assert "is longer than the model's context length" in output.err
    assert "8 requests failed" in output.err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_mixes_lengths_at_concurrency_64_and_leaves_no_page_held(tiny):
    command = "bench --concurrency 64 --num-prompts 96 --prompt-words 50 --max-tokens 16 --ignore-eos"
    with split(tiny) as cluster:
        requests = []
        serve = cluster.frontend.dispatcher.serve

        def watched(model, request_state):
            requests.append(request_state.request)
            return serve(model, request_state)

        cluster.frontend.dispatcher.serve = watched
        assert main(f"{command} --url {cluster.url} --random-range-ratio 0.1".split()) == 0
        cluster.wait_idle()
    lengths = [request.prompt_len for request in requests[1:]]
    assert len(lengths) == 96
    assert max(lengths) > 3 * min(lengths)
    assert {request.sampling.max_new_tokens for request in requests} == set(range(1, 17))


def test_bench_says_when_its_flags_cannot_do_what_they_say(tiny, capsys):
    assert main(["bench", "--data", "prompts.jsonl", "--random-range-ratio", "0.5"]) == 2
    assert "cannot go with --data" in capsys.readouterr().err
    with colocated(tiny, PLAIN) as server:
        assert main(f"bench --url {server.url} --concurrency 64 --num-prompts 2 --prompt-words 2".split()) == 0
    assert "--concurrency 64 is never reached" in capsys.readouterr().err


def test_the_figures():
    right = prompts.Prompt("", 1200)
    wrong = prompts.Prompt("", 3)
    results = [
        Result(right, 0, [1, 1.5, 3], "so 1,200.", 10, 5, tokens=5, steps=2),
        Result(wrong, 0, [4, 4.1], "4", 30, 0, tokens=2, steps=1),
        Result(wrong, 0, error="lost"),
    ]
    figures = report.summarise(results, 10, ttft_limit_ms=2000, tpot_limit_ms=600)
    expected = {
        "failed": 1,
        "output_tok_s": 0.7,
        "goodput_req_s": 0.1,
        "ttft_p99_ms": 4000,
        "tpot_p50_ms": 100,
        "gap_p50_ms": 500,
        "gap_p99_ms": 1500,
        "tokens_a_step": 5 / 3,
        "accuracy": 1 / 3,
        "prompt_tok_s_per_request": 8,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "points",
    [
        [(50, 20)],
        [(50, 20), (50.1, 20), (69, 210), (69.5, 9000)],  # two at one place, and a wall at the highest throughput
        [(0, None)],  # every request failed
    ],
)
def test_a_plot_shows_every_point_label_and_name_whole(points):
    names = ["_first $x^$", "http://127.0.0.1:8000/" + "long/" * 30]
    runs = [
        {"endpoint": name, "load": "256 at once", "output_tok_s": x, "tpot_p50_ms": y, "ttft_p50_ms": y}
        for name in names
        for x, y in points
    ]
    figure = plot.draw(runs)
    figure.draw_without_rendering()

    def holds(outer, inner):
        return outer.contains(*inner.min) and outer.contains(*inner.max)

    (legend,) = figure.legends
    assert len(legend.texts) == 2
    assert holds(figure.bbox, legend.get_window_extent())
    for axes in figure.axes:
        labels = [text.get_window_extent() for text in axes.texts]
        markers = [line.get_window_extent() for line in axes.lines if len(line.get_xdata())]
        assert len(labels) == sum(run["ttft_p50_ms"] is not None for run in runs)
        assert all(holds(axes.bbox, box) for box in labels + markers)
        assert not any(first.overlaps(second) for first, second in combinations(labels, 2))
        assert holds(figure.bbox, axes.get_tightbbox())
        assert not legend.get_window_extent().overlaps(axes.get_tightbbox())


def test_doctor_measures_each_transport():
    output = subprocess.run([sys.executable, "-m", "pdspec", "doctor"], text=True, capture_output=True).stdout
    assert "C++" in output and "all passed the launch check" in output
    assert output.count("GB/s") >= 1 + 2 * HAS_NIXL


def test_a_dry_run_lists_every_refusal_and_starts_nothing(tmp_path, capsys):
    (tmp_path / "flags.yaml").write_text("page_size: 8\nenable-lora: true\n")
    line = (
        "serve --dry-run --model nowhere --tp 2 --quantization gguf --dtype int4 --enable-dp-attention --config "
        f"{tmp_path}/flags.yaml"
    )
    assert main(f"{line} --speculative-algorithm EAGLE3".split()) == 2
    refusals = capsys.readouterr().out.splitlines()
    named = ["enable-lora", "--quantization", "--dtype", "--enable-dp-attention", "--speculative-draft-model-path"]
    assert all(name in refusal for name, refusal in zip(named, refusals, strict=True))
    assert main(["serve", "--dry-run", "--model", "nowhere", "--device", "cuda"]) == 0


def test_one_trace_spans_all_three_processes(tiny):
    spans = {}

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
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
            cluster.wait_for_all_roles().headers["traceparent"] = f"00-{'ab' * 16}-{'cd' * 8}-01"
            cluster.ids("Hello")
            wait_until(lambda: len(spans) == 3)
        collector.shutdown()
    assert {span.trace_id.hex() for span in spans.values()} == {"ab" * 16}
    assert spans["pdspec-prefill"].parent_span_id == spans["pdspec-balancer"].span_id
    assert spans["pdspec-decode"].parent_span_id == spans["pdspec-balancer"].span_id
