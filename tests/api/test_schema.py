"""Requests made up from the server's own OpenAPI description, valid or not, never get a 5xx."""

import subprocess
import sys

from tests.support.cluster import split


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    with split(tiny, "--context-length 200") as cluster:
        # /admin is left out: it would have the balancer call made-up hosts.
        options = "--checks not_a_server_error --mode all --phases coverage,fuzzing --max-examples 20 --seed 1"
        options += " --suppress-health-check all --generation-database none --exclude-path-regex ^/admin"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster.url}/openapi.json", *options.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert cluster.metric("answers_total", outcome="length") > 20  # it reached the workers too
