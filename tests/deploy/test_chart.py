"""The chart against a real API server on loopback. No pod runs; test_pods.py runs their commands."""

import contextlib
import json
import os
import subprocess

import pytest
import trustme
import yaml

from tests.support.client import wait_until
from tests.support.processes import free_port

CHART = "helm/pdspec"
EVERYTHING = (
    "ingress.enabled=true,ingress.host=llm.example.com,ingress.tlsSecret=tls,"
    "prefill.autoscaling.enabled=true,decode.autoscaling.enabled=true,"
    "networkPolicy.monitoring[0].namespaceSelector.matchLabels.team=metrics"
)


@pytest.fixture
def kube(run, tmp_path):
    etcd, peer, port = (free_port() for _ in range(3))
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    commands = [
        f"etcd --data-dir {tmp_path}/etcd --listen-client-urls http://127.0.0.1:{etcd} "
        f"--advertise-client-urls http://127.0.0.1:{etcd} --listen-peer-urls http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers http://127.0.0.1:{etcd} --bind-address 127.0.0.1 --secure-port {port} "
        f"--advertise-address 127.0.0.1 --cert-dir {tmp_path}/certs --token-auth-file {tmp_path}/tokens "
        f"--service-account-key-file {tmp_path}/key.pem --service-account-signing-key-file {tmp_path}/key.pem "
        "--service-account-issuer test --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 "
        "--disable-admission-plugins ServiceAccount",
    ]
    environment = os.environ | {"KUBECONFIG": str(tmp_path / "config"), "HOME": str(tmp_path)}
    with contextlib.ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(
                subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)

        def serving():
            result = run("kubectl", "get", "namespace", "default", env=environment, check=False)
            return result.returncode == 0

        wait_until(serving, 90)
        yield lambda command, **options: run(*command.split(), env=environment, **options)


@pytest.mark.parametrize(
    "values", ["values", "examples/cpu", "examples/llama-8b-eagle3-rdma", "examples/deepseek-v3-two-nodes"]
)
def test_it_lints(run, values):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "-f", f"{CHART}/{values}.yaml")


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("decode.replica=2", "replica"),
        ("workers.port=99999", "port"),
        ("drafter.algorithm=EAGLE3", "drafter.path"),
        ("drafter.algorithm=DSPARK", "drafter.path"),
        ("decode.nodes=0", "nodes"),
        ("decode.nodes=2,workers.joinPort=30000", "workers.joinPort"),
        ("ingress.enabled=true", "ingress.host"),
        ("serviceMonitor.enabled=true", "networkPolicy.monitoring"),
    ],
)
def test_a_wrong_value_is_named(run, setting, named):
    result = run("helm", "template", CHART, "--set", setting, check=False)
    assert result.returncode and named in result.stderr


def test_the_service_monitor_selects_every_service(run):
    rendered = run("helm", "template", CHART, "--set", f"{EVERYTHING},serviceMonitor.enabled=true")
    objects = list(yaml.safe_load_all(rendered))
    (monitor,) = (each["spec"] for each in objects if each["kind"] == "ServiceMonitor")
    services = [each["metadata"]["labels"] for each in objects if each["kind"] == "Service"]
    assert len(services) == 3
    for labels in services:
        assert monitor["selector"]["matchLabels"].items() <= labels.items()


def test_install_upgrade_and_roll_back_keep_the_secrets(kube):
    def state():
        deployment = json.loads(kube("kubectl get deployment pdspec-decode -o json"))
        secret = json.loads(kube("kubectl get secret pdspec -o json"))
        return deployment["spec"]["template"]["spec"]["containers"][0], secret["data"]

    install = f"helm install pdspec {CHART} -f {CHART}/examples/cpu.yaml --set secrets.hubToken=h"
    assert "port-forward" in kube(install)
    installed, secrets = state()
    kube(f"helm upgrade pdspec {CHART} -f {CHART}/examples/llama-8b-eagle3-rdma.yaml --set {EVERYTHING}")
    upgraded, kept = state()
    assert upgraded["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/ib": "1"}
    assert upgraded["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert len(kube("kubectl get hpa,ingress,networkpolicy,pdb -o name").split()) == 2 + 1 + 1 + 3
    assert kept == secrets
    assert set(secrets) == {"api-key", "cluster-token", "hub-token"}
    kube("helm rollback pdspec 1")
    assert state() == (installed, secrets)
    test_pod = kube(f"helm template {CHART} -s templates/tests/generate.yaml")
    assert "created" in kube("kubectl create -f -", input=test_pod)


def test_a_worker_of_several_pods_is_one_group_that_scales_and_restarts_together(kube):
    values = f"-f {CHART}/examples/deepseek-v3-two-nodes.yaml --set {EVERYTHING},prefill.nodes=1"
    rendered = yaml.safe_load_all(kube(f"helm template pdspec {CHART} {values}"))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered}
    assert ("Deployment", "pdspec-prefill") in objects
    assert ("Deployment", "pdspec-decode") not in objects
    group = objects.pop(("LeaderWorkerSet", "pdspec-decode-group"))
    assert ("Service", "pdspec-decode-group") not in objects  # the controller makes that one
    scaled = objects["HorizontalPodAutoscaler", "pdspec-decode"]["spec"]["scaleTargetRef"]
    assert scaled == {"apiVersion": group["apiVersion"], "kind": group["kind"], "name": "pdspec-decode-group"}
    pods = group["spec"]["leaderWorkerTemplate"]
    assert (pods["size"], pods["restartPolicy"]) == (2, "RecreateGroupOnPodRestart")
    template = pods["workerTemplate"]
    (container,) = template["spec"]["containers"]
    assert {"--tp-size=16", "--nnodes=2"} <= set(container["args"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 8

    # The network policy covers every pod of the group, and lets each reach the others on any port.
    labels = template["metadata"]["labels"]
    policy = objects["NetworkPolicy", "pdspec-workers"]["spec"]
    assert labels["app.kubernetes.io/component"] in policy["podSelector"]["matchExpressions"][0]["values"]
    own_release = policy["ingress"][0]
    assert own_release["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()
    assert "ports" not in own_release

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node", "labels": labels}, "spec": template["spec"]}
    kube("kubectl create -f -", input=yaml.safe_dump_all([pod, *objects.values()]))
