"""What a chart makes of the release's values."""

import os
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.release.checkout import RELEASE, ROOT
from tests.release.deployment import DATA

VALUES = DATA / "chart"
OPTIONAL_PARTS = (
    "ingress.enabled=true,ingress.host=llm.example.com,ingress.tlsSecret=tls,serviceMonitor.enabled=true,"
    "prefill.autoscaling.enabled=true,decode.autoscaling.enabled=true,model.revision=v1,drafter.revision=v2,"
    "networkPolicy.monitoring[0].namespaceSelector.matchLabels.team=metrics"
)
CASES = {
    "values": [],
    "cpu": ["--values", VALUES / "cpu.yaml"],
    "rdma": ["--values", VALUES / "llama-8b-eagle3-rdma.yaml"],
    "everything": ["--values", VALUES / "llama-8b-eagle3-rdma.yaml", "--set", OPTIONAL_PARTS],
}


def release_chart(folder):
    """The release's own chart with its examples, from git history. It needs none of a checkout's build."""
    if given := os.environ.get("PDSPEC_RELEASE_CHECKOUT"):
        return Path(given).absolute() / "helm/pdspec"
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "helm"], capture_output=True)
    assert archive.returncode == 0, f"git cannot read {RELEASE}; in a shallow clone, run `git fetch --unshallow`"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "helm/pdspec"


def render(chart, case):
    """A line for each object, and for each Deployment's selector, replicas, arguments and resources."""
    assert shutil.which("helm"), "helm is not on the path; run `make test-deploy`"
    command = ["helm", "template", "pdspec", chart, "--values", VALUES / "values.yaml", *CASES[case]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = set()
    for manifest in yaml.safe_load_all(result.stdout):
        name = manifest["metadata"]["name"]
        lines.add(f"{manifest['kind']} {name}")
        if manifest["kind"] != "Deployment":
            continue
        spec = manifest["spec"]
        (container,) = spec["template"]["spec"]["containers"]
        lines.add(f"{name} selects {spec['selector']}")  # Kubernetes refuses an upgrade that changes this
        lines.add(f"{name} has {spec.get('replicas', 'autoscaled')} replicas of {container['resources']}")
        lines.update(f"{name} {argument}" for argument in container["args"])
    return lines
