"""`pdspec up` checks a model's config without importing torch."""

import json
import subprocess
import sys
from pathlib import Path

from pdspec.launch.footprints import _read_apart, read_footprints
from tests.support.cluster import make_config


def test_another_process_finds_the_same_footprints(tiny, tiny_draft):
    config = make_config(tiny, f"--tp-size 2 --speculative-draft-model-path {tiny_draft}")
    assert _read_apart(config) == read_footprints(config)


def test_up_refuses_a_config_before_it_looks_for_weights(tiny, tmp_path):
    raw = json.loads(Path(tiny, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"scale_depth": 1.4}))
    command = [sys.executable, "-X", "importtime", "-m", "pdspec", "up", "--model", tmp_path, "--port", "0"]
    up = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert up.returncode != 0
    assert "scale_depth 1.4 is not supported" in up.stderr
    assert "Traceback" not in up.stderr
    assert " torch\n" not in up.stderr
