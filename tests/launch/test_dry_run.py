"""What would go wrong at launch or later is found by --dry-run."""

import json
import shutil

import pytest

from pdspec.launch import flags
from pdspec.launch.cli import main
from pdspec.launch.settings import traces_url
from tests.support.cluster import make_config


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("dry-run")
    for name in ("other", "no-weights", "no-tokenizer"):
        shutil.copytree(tiny, folder / name)
    (folder / "other/config.json").write_text('{"model_type": "other", "architectures": ["OtherForCausalLM"]}')
    (folder / "no-weights/model.safetensors").unlink()
    (folder / "no-tokenizer/tokenizer.json").unlink()
    (folder / "broken.jinja").write_text("{% if messages %}")
    (folder / "strict.jinja").write_text("{{ raise_exception('a system message must come first') }}")
    (folder / "devices.json").write_text(json.dumps({"0": "mlx5_0", "1": "mlx5_1, mlx5_2"}))
    return folder


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("serve --model {m} --chat-template llama-2", "built-in chat templates"),
        ("serve --model {m} --chat-template {f}/absent.jinja", "absent.jinja"),
        ("serve --model {m} --chat-template {f}/broken.jinja", "broken.jinja, line 1"),
        ("serve --model {m} --disaggregation-ib-device {f}/absent.json", "absent.json"),
        ("serve --model {m} --disaggregation-ib-device {f}/devices.json --base-gpu-id 2", "GPU 2"),
        ("serve --model {m} --disaggregation-ib-device mlx5_0 --disaggregation-transfer-backend zmq", "only TCP"),
        ("serve --model {m} --otlp-traces-endpoint localhost:4317", "OTLP over gRPC"),
        ("serve --model {m} --otlp-traces-endpoint http://localhost:4317", "OTLP over gRPC"),
        ("serve --model {m} --enable-trace", "OTLP over gRPC"),
        ("serve --model {m} --ssl-certfile {f}/absent.pem", "go together"),
        ("serve --model {f}/absent", "does not exist"),
        ("serve --model absent/folder/model", "does not exist"),
        ("serve --model {f}/other", "OtherForCausalLM"),
        ("serve --model {f}/no-weights", "no model.safetensors"),
        ("serve --model {f}/no-tokenizer", "no tokenizer.json"),
        ("serve --model {m} --context-length 1k", "512 positions"),
        ("serve --model {m} --speculative-draft-model {f}/absent", "does not exist"),
        ("serve --model {m} --speculative-draft-model {m} --speculative-algorithm EAGLE3", "STANDALONE's"),
        ("serve --model {m} --json-model-override-args [1]", "not a JSON object"),
        ('serve --model {m} --json-model-override-args {{"hidden_act":"relu"}}', "relu"),
        ("up --model {f}/absent", "does not exist"),
        ("lb --prefill http://127.0.0.1:1 --worker-urls http://127.0.0.1:1/", "both --prefill and --worker-urls"),
    ],
)
def test_a_dry_run_and_a_launch_refuse_alike(tiny, files, capsys, line, named):
    argv = [*line.format(m=tiny, f=files).split(), "--port", "0"]
    assert main([*argv, "--dry-run"]) == 2
    (refusal,) = (each for each in capsys.readouterr().out.splitlines() if each.startswith("refused:"))
    assert named in refusal
    assert main(argv) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("serve --model {m} --speculative-draft-model {m} --chat-template {f}/strict.jinja", 0, "accepted"),
        ("serve --model {f}/no-weights --load-format dummy --tool-call-parser auto", 0, "accepted"),
        ("serve --model {m} --speculative-draft-model owner/draft", 0, "accepted"),
        ("serve --model {m} --tp 64", 2, "leaves a rank with none"),
        ("serve --model m --disaggregation-ib-device absent0", 0, "warning:"),
        ("serve --model m --device cuda --base-gpu-id 99", 0, "needs 100"),
        ("serve --model m --chat-template mine", 0, "warning:"),
        ("lb --prefill http://127.0.0.1:1", 0, "give --decode"),
        ("train-draft --model m --data {f}/absent.jsonl --output head", 2, "absent.jsonl"),
        ("bench --rate 1 --concurrency 2", 2, "not allowed with"),
    ],
)
def test_what_only_this_machine_lacks_is_no_refusal(tiny, files, capsys, monkeypatch, line, status, said):
    monkeypatch.setattr("pdspec.loader.hub._download", lambda *_: pytest.fail("a dry run used the hub"))
    assert main([*line.format(m=tiny, f=files).split(), "--dry-run"]) == status
    assert said in capsys.readouterr().out


def test_a_file_maps_gpus_to_rdma_devices(files):
    config = make_config("m", f"--disaggregation-ib-device {files}/devices.json --base-gpu-id 1")
    assert config.transfer.rdma_devices == ("mlx5_1", "mlx5_2")


@pytest.mark.parametrize(("path", "posted_to"), [("", "/v1/traces"), ("/own", "/own")])
def test_a_collectors_address_gets_the_path_for_traces(path, posted_to):
    args = flags.lb_parser().parse_args(["--enable-trace", "--otlp-traces-endpoint", f"http://collector:4318{path}"])
    assert traces_url(args) == f"http://collector:4318{posted_to}"
