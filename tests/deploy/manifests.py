"""The chart's files, and ways into the objects that it makes."""

from pathlib import Path

CHART = "helm/pdspec"
EXAMPLES = sorted(map(str, Path(CHART).glob("examples/*.yaml")))
TWO_NODES = f"{CHART}/examples/deepseek-v3-fp8-mtp-two-nodes.yaml"
ADDITIONS = "tests/deploy/additions.yaml"
ROLES = ("balancer", "prefill", "decode")
EVERYTHING = (
    "ingress.enabled=true,ingress.host=llm.example.com,ingress.tlsSecret=tls,"
    "prefill.autoscaling.enabled=true,decode.autoscaling.enabled=true,"
    "networkPolicy.monitoring[0].namespaceSelector.matchLabels.team=metrics"
)


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_of(objects, role):
    """A role's pod template."""
    if group := objects.get(("LeaderWorkerSet", f"pdspec-{role}-group")):
        return group["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    return objects["Deployment", f"pdspec-{role}"]["spec"]["template"]


def container_of(objects, role):
    return pod_of(objects, role)["spec"]["containers"][0]
