"""The chart against a real API server on loopback. No pod runs; test_pods.py runs their commands."""

import base64
import contextlib
import json
import os
import subprocess
import uuid

import pytest
import trustme
import yaml

from tests.deploy.manifests import ADDITIONS, CHART, EVERYTHING, ROLES, TWO_NODES, by_name, pod_of
from tests.release.chart import release_chart
from tests.support.client import wait_until
from tests.support.processes import free_port


@pytest.fixture(scope="module")
def api_server(run, tmp_path_factory):
    """The environment in which helm and kubectl reach it."""
    tmp_path = tmp_path_factory.mktemp("kube")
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
        "--service-account-issuer test --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/16 "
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
        yield environment


@pytest.fixture
def kube(run, api_server):
    """Runs a command of helm or kubectl in a namespace of this test's own."""
    namespace = f"test-{uuid.uuid4().hex[:8]}"
    run("kubectl", "create", "namespace", namespace, env=api_server)
    return lambda command, **options: run(*command.split(), "--namespace", namespace, env=api_server, **options)


def stored(kube):
    kinds = "deployment,service,secret,serviceaccount,pdb,networkpolicy,hpa,ingress"
    listed = kube(f"kubectl get {kinds} --selector app.kubernetes.io/instance=pdspec -o json")
    return by_name(json.loads(listed)["items"])


def rolled(before, after):
    return {role for role in ROLES if pod_of(before, role) != pod_of(after, role)}


@pytest.mark.parametrize("reuse", [False, True], ids=["values-again", "reuse-values"])
@pytest.mark.parametrize("example", ["values", "examples/cpu", "examples/llama-8b-eagle3-rdma"])
def test_it_upgrades_from_the_last_release_with_that_releases_values(kube, tmp_path, example, reuse):
    old_chart = release_chart(tmp_path)
    values = f"-f {old_chart}/{example}.yaml"
    if "rdma" in example:
        values += f" --set {EVERYTHING},secrets.hubToken=h,workers.env[0].name=UCX_LOG_LEVEL,workers.env[0].value=info"
    kube(f"helm install pdspec {old_chart} {values}")
    before = stored(kube)
    kube(f"helm upgrade pdspec {CHART} {'--reuse-values' if reuse else values}")
    after = stored(kube)

    # Every object is changed in place. The secrets are kept, and the pods gain only their checksum.
    assert after.keys() == before.keys()
    secret = after["Secret", "pdspec"]["data"]
    assert secret.pop("salt")
    assert secret == before["Secret", "pdspec"]["data"]
    for role in ROLES:
        assert list(pod_of(after, role)["metadata"].pop("annotations")) == ["pdspec/secret-checksum"]
    for key, old in before.items():
        assert after[key]["metadata"]["uid"] == old["metadata"]["uid"]
        assert after[key].get("spec") == old.get("spec")


def test_new_values_join_the_last_releases_and_it_can_be_rolled_back_to(kube, tmp_path):
    kube(f"helm install pdspec {release_chart(tmp_path)}")
    before = stored(kube)
    new = f"-f {ADDITIONS} --set balancer.autoBalance=true,hicache.size=8,hicache.existingClaim=pages"
    notes = kube(f"helm upgrade pdspec {CHART} --reuse-values {new}")
    assert "none to move until there are three" in notes
    after = stored(kube)
    assert {name for kind, name in after if kind == "PodDisruptionBudget"} == {"pdspec-balancer", "pdspec-workers"}
    assert ("ServiceAccount", "pdspec") in after
    decode = pod_of(after, "decode")["spec"]
    assert [container["name"] for container in decode["containers"]] == ["worker", "logs"]
    assert "--hicache-storage-dir=/hicache" in decode["containers"][0]["args"]

    # The last release had no workers.joinPort.
    grouped = kube(f"helm upgrade pdspec {CHART} --reuse-values --set decode.nodes=2,workers.port=29500", check=False)
    assert "workers.joinPort must differ from workers.port" in grouped.stderr
    kube("helm rollback pdspec 1")
    assert rolled(before, stored(kube)) == set()


def test_a_changed_secret_rolls_the_pods_that_read_it_and_no_others(kube):
    def upgrade(setting):
        before = stored(kube)
        kube(f"helm upgrade pdspec {CHART} --reuse-values --set {setting}")
        return rolled(before, stored(kube))

    kube(f"helm install pdspec {CHART}")
    assert upgrade("decode.replicas=3") == set()
    assert upgrade("secrets.clusterToken=changed") == set(ROLES)
    assert upgrade("secrets.apiKey=changed") == {"balancer"}
    assert upgrade("secrets.hubToken=changed") == {"prefill", "decode"}
    assert upgrade("secrets.clusterToken=") == set()  # the last one is kept
    assert base64.b64decode(stored(kube)["Secret", "pdspec"]["data"]["cluster-token"]) == b"changed"


def test_a_pods_checksum_cannot_be_worked_out_from_the_secrets(kube):
    checksums = set()
    for _ in range(2):
        kube(f"helm install pdspec {CHART} --set secrets.apiKey=key,secrets.clusterToken=token")
        objects = stored(kube)
        checksums |= {pod_of(objects, role)["metadata"]["annotations"]["pdspec/secret-checksum"] for role in ROLES}
        kube("helm uninstall pdspec")
    assert len(checksums) == 4  # the balancers' and the workers', of each install


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        ("", True),
        ("--set rdma.enabled=true", False),
        ("--set prefill.replicas=0", False),
        (f"-f {CHART}/examples/cpu.yaml", False),
    ],
)
def test_the_notes_say_when_kv_crosses_between_gpus_over_tcp_and_what_it_costs(kube, values, warns):
    notes = kube(f"helm install pdspec {CHART} {values}")
    assert ("KV crosses from prefill to decode over TCP" in notes) == warns
    assert ("costs time to first token" in notes) == warns


def test_install_upgrade_and_roll_back_keep_the_secrets(kube):
    def state():
        objects = stored(kube)
        return pod_of(objects, "decode")["spec"]["containers"][0], objects["Secret", "pdspec"]["data"]

    install = f"helm install pdspec {CHART} -f {CHART}/examples/cpu.yaml --set secrets.hubToken=h"
    assert "port-forward" in kube(install)
    installed, secrets = state()
    kube(f"helm upgrade pdspec {CHART} -f {CHART}/examples/llama-8b-eagle3-rdma.yaml --set {EVERYTHING}")
    upgraded, kept = state()
    assert upgraded["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/ib": "1"}
    assert upgraded["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert len(kube("kubectl get hpa,ingress,networkpolicy,pdb -o name").split()) == 2 + 1 + 1 + 3
    assert kept == secrets
    assert set(secrets) == {"api-key", "cluster-token", "hub-token", "salt"}
    kube("helm rollback pdspec 1")
    assert state() == (installed, secrets)
    test_pod = kube(f"helm template {CHART} -s templates/tests/generate.yaml")
    assert "created" in kube("kubectl create -f -", input=test_pod)


def test_a_worker_of_several_pods_is_one_group_that_scales_and_restarts_together(kube):
    values = f"-f {TWO_NODES} -f {ADDITIONS} --set {EVERYTHING},prefill.nodes=1"
    objects = by_name(yaml.safe_load_all(kube(f"helm template pdspec {CHART} {values}")))
    assert ("Deployment", "pdspec-prefill") in objects
    assert ("Deployment", "pdspec-decode") not in objects
    group = objects.pop(("LeaderWorkerSet", "pdspec-decode-group"))
    assert ("Service", "pdspec-decode-group") not in objects  # the controller makes that one
    scaled = objects["HorizontalPodAutoscaler", "pdspec-decode"]["spec"]["scaleTargetRef"]
    assert scaled == {"apiVersion": group["apiVersion"], "kind": group["kind"], "name": "pdspec-decode-group"}
    pods = group["spec"]["leaderWorkerTemplate"]
    assert (pods["size"], pods["restartPolicy"]) == (2, "RecreateGroupOnPodRestart")
    template = pods["workerTemplate"]
    container = template["spec"]["containers"][0]
    assert {"--tp-size=16", "--nnodes=2"} <= set(container["args"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 8

    # The network policy covers every pod of the group, and lets each reach the others on any port.
    labels = template["metadata"]["labels"]
    policy = objects["NetworkPolicy", "pdspec-workers"]["spec"]
    assert labels["app.kubernetes.io/component"] in policy["podSelector"]["matchExpressions"][0]["values"]
    own_release = policy["ingress"][0]
    assert own_release["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()
    assert "ports" not in own_release

    metadata = template["metadata"] | {"name": "node"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    kube("kubectl create -f -", input=yaml.safe_dump_all([pod, *objects.values()]))
