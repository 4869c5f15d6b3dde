"""What the chart renders, and what it refuses. test_api_server.py installs it."""

import pytest
import yaml

from tests.deploy.manifests import ADDITIONS, CHART, EVERYTHING, EXAMPLES, ROLES, by_name, container_of, pod_of

DIGEST = "sha256:" + "0123456789abcdef" * 4
NETWORKS = "k8s.v1.cni.cncf.io/networks"
AUTOSCALED = "decode: {autoscaling: {enabled: true}}"


@pytest.fixture
def render(run):
    """Takes values as the inside of a YAML mapping, and more of helm's flags."""

    def render(values="", *flags):
        rendered = run("helm", "template", "pdspec", CHART, *flags, "-f", "-", input=f"{{{values}}}")
        return by_name(yaml.safe_load_all(rendered))

    return render


def names(items):
    return [item["name"] for item in items]


@pytest.mark.parametrize("values", [f"{CHART}/values.yaml", *EXAMPLES])
def test_it_lints(run, values):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "-f", values)


TYPING_MISTAKES = [
    ("decode: {replica: 2}", "replica"),
    ("decode: {nodes: 0}", "nodes"),
    ("model: {path: null}", "path"),
    ("decode: {resources: {limit: {cpu: 1}}}", "limit"),
    ("workers: {port: 99999}", "port"),
    ("workers: {sidecar: []}", "sidecar"),
    ("workers: {env: [{name: A, value: 1}]}", "value"),
    ("workers: {env: [{name: A, valueFrom: {secretRef: {name: a}}}]}", "secretRef"),
    ("workers: {envFrom: [{configmapRef: {name: a}}]}", "configmapRef"),
    ("prefill: {volumes: [{name: a, hostpath: {path: /a}}]}", "hostpath"),
    ("prefill: {volumeMounts: [{name: tmp, path: /a}]}", "mountPath"),
    ("balancer: {sidecars: [{name: a, comand: [a]}]}", "comand"),
    ("balancer: {topologySpreadConstraints: [{maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]}", "topologyKey"),
    ("podLabels: {inject: true}", "inject"),
    ("image: {digest: 0123abc}", "digest"),
    ("hicache: {size: 64Gi}", "size"),
    ("hicache: {size: 1, volume: {claimName: a}}", "claimName"),
    ("rdma: {enabled: true, networks: ['a, b']}", "networks"),
    ("httpRoute: {timeout: 1 hour}", "timeout"),
]
COLLISIONS = [
    ("commonLabels: {app.kubernetes.io/version: a}", 'commonLabels has the label "app.kubernetes.io/version"'),
    ("podLabels: {app.kubernetes.io/name: a}", 'podLabels has the label "app.kubernetes.io/name", which the chart'),
    ("decode: {podLabels: {app.kubernetes.io/component: a}}", "decode.podLabels has the label"),
    ("workers: {podLabels: {leaderworkerset.sigs.k8s.io/name: a}}", "which the pods' controller already uses"),
    ("serviceMonitor: {labels: {app.kubernetes.io/name: a}}", "serviceMonitor.labels has the label"),
    (f"rdma: {{enabled: true, networks: [a]}}, podAnnotations: {{{NETWORKS}: b}}", "podAnnotations has the annotation"),
    ("prefill: {env: [{name: POD_IP, value: a}]}", 'prefill.env has the variable "POD_IP", which the chart'),
    ("balancer: {env: [{name: PDSPEC_API_KEY, value: a}]}", "it comes from the values under secrets"),
    ("secrets: {hubToken: a}, decode: {env: [{name: HF_TOKEN, value: b}]}", 'decode.env has the variable "HF_TOKEN"'),
    ("decode: {nodes: 2, env: [{name: LWS_WORKER_INDEX, value: a}]}", "decode.env has the variable"),
    ("decode: {volumes: [{name: shm, emptyDir: {}}]}", 'decode.volumes has the volume "shm", which the chart'),
    ("workers: &both {volumes: [{name: a, emptyDir: {}}]}, decode: *both", "which workers.volumes already uses"),
    ("decode: {volumeMounts: [{name: tmp, mountPath: /cache/}]}", 'has the path "/cache", which the chart'),
    ("prefill: {sidecars: [{name: worker}]}", 'prefill.sidecars has the container "worker", which the chart'),
    ("balancer: {initContainers: [{name: a}], sidecars: [{name: a}]}", "which balancer.initContainers already uses"),
    ("balancer: {sidecars: [{name: a, ports: [{name: http, containerPort: 1}]}]}", 'has the port "http"'),
    ("decode: {sidecars: [{name: a, ports: [{containerPort: 30000}]}]}", 'has the port "30000"'),
]
COMBINATIONS = [
    ("drafter: {algorithm: EAGLE3}", "drafter.path"),
    ("drafter: {algorithm: DSPARK}", "drafter.path"),
    ("decode: {nodes: 2}, workers: {joinPort: 30000}", "workers.joinPort"),
    ("ingress: {enabled: true}", "ingress.host"),
    ("httpRoute: {enabled: true}", "httpRoute.parentRefs"),
    ("serviceMonitor: {enabled: true}", "networkPolicy.monitoring"),
    ("serviceAccount: {annotations: {a: b}}", "serviceAccount.create"),
    (f"image: {{repository: a@sha256, digest: '{DIGEST}'}}", "already has a digest"),
    ("rdma: {networks: [a]}", "rdma.networks needs rdma.enabled"),
    ("balancer: {volumeMounts: [{name: cache, mountPath: /a}]}", '"cache", which balancer pods do not have'),
    ("decode: {sidecars: [{name: a, volumeMounts: [{name: b, mountPath: /b}]}]}", "decode.sidecars mounts the volume"),
    (f"{AUTOSCALED}, balancer: {{autoBalance: true}}", "balancer.autoBalance cannot go with decode.autoscaling"),
    (
        "prefill: {autoscaling: {enabled: true}}, balancer: {args: [--policy=random, --auto-balance]}",
        "--auto-balance in balancer.args cannot go with prefill.autoscaling",
    ),
    (
        f"{AUTOSCALED}, balancer: {{args: [--config, /a/flags.yaml], volumeMounts: [{{name: a, mountPath: /a}}], "
        "volumes: [{name: a, configMap: {name: a}}]}",
        "cannot see whether the file has auto-balance",
    ),
    ("hicache: {existingClaim: a}", "needs hicache.size"),
    ("hicache: {size: 1, existingClaim: a, volume: {emptyDir: {}}}", "not both"),
    ("hicache: {size: 1}, prefill: {gpus: 0}, decode: {gpus: 0}", "needs hicache.existingClaim or hicache.volume"),
    ("hicache: {size: 1}, decode: {args: [--hicache-size=9]}", "the values under hicache set that flag"),
    ("hicache: {size: 9000, existingClaim: a, reserveMemory: false}", "needs prefill.resources.limits.memory"),
    ("hicache: {size: 2, volume: {emptyDir: {sizeLimit: 1Gi}}}", "would evict the pod"),
    ("hicache: {size: 1}, decode: {resources: {limits: {memory: 8GB}}}", 'decode.resources.limits.memory is "8GB"'),
]


@pytest.mark.parametrize(("values", "named"), TYPING_MISTAKES + COLLISIONS + COMBINATIONS)
def test_a_wrong_value_is_named(run, values, named):
    result = run("helm", "template", CHART, "-f", "-", input=f"{{{values}}}", check=False)
    assert result.returncode
    assert named in result.stderr


@pytest.mark.parametrize("nodes", [1, 2])
def test_additions_reach_the_pods_of_their_role_and_no_others(render, nodes):
    objects = render(f"decode: {{nodes: {nodes}}}", "-f", ADDITIONS)
    assert all(each["metadata"]["labels"]["team"] == "search" for each in objects.values())
    assert objects["Service", "pdspec"]["metadata"]["annotations"] == {"example.com/internal": "true"}
    assert objects["ServiceAccount", "pdspec"]["metadata"]["annotations"] == {"example.com/identity": "models"}

    metadata = [pod_of(objects, role)["metadata"] for role in ROLES]
    assert [each["labels"].get("pool") for each in metadata] == [None, "shared", "fast"]
    assert {(each["labels"]["team"], each["labels"]["tier"]) for each in metadata} == {("search", "serving")}
    assert [each["annotations"]["example.com/owner"] for each in metadata] == ["search", "search", "decode"]

    pods = [pod_of(objects, role)["spec"] for role in ROLES]
    assert [pod["serviceAccountName"] for pod in pods] == ["pdspec", "reader", "reader"]
    assert [pod.get("runtimeClassName") for pod in pods] == [None, "nvidia", None]
    assert [pod.get("priorityClassName") for pod in pods] == [None, None, "system-cluster-critical"]
    assert [names(pod["containers"]) for pod in pods] == [["balancer"], ["worker"], ["worker", "logs"]]
    assert [names(pod["initContainers"]) for pod in pods] == [["proxy"], ["doctor"], ["doctor"]]
    shared = ["cache", "shm", "tmp", "models"]
    assert [names(pod["volumes"]) for pod in pods] == [["authority"], shared, [*shared, "logs"]]
    images = [each["image"] for each in pods[2]["initContainers"] + pods[2]["containers"]]
    assert images == [f"pdspec@{DIGEST}", f"pdspec@{DIGEST}", "logs:1"]
    (spread,) = pods[2]["topologySpreadConstraints"]
    selected = [spread["labelSelector"]["matchLabels"].items() <= each["labels"].items() for each in metadata]
    assert selected == [False, False, True]

    containers = [container_of(objects, role) for role in ROLES]
    assert [names(each["volumeMounts"]) for each in containers] == [["authority"], shared, shared]
    assert [len(each.get("envFrom", [])) for each in containers] == [0, 1, 2]
    assert containers[0]["env"][-1] == {"name": "FORWARDED_ALLOW_IPS", "value": "10.0.0.0/8"}
    node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert containers[1]["env"][-2:] == [{"name": "NCCL_DEBUG", "value": "WARN"}, node]
    assert containers[2]["env"][-2:] == [{"name": "NCCL_DEBUG", "value": "INFO"}, node]


def test_an_optional_value_may_be_left_empty(render):
    given = "secrets: {existing: a}, hicache: {size: 1}"
    empty = "model: {args: null}, drafter: {algorithm: null}, decode: {args: null, env: null}, serviceAccount: null"
    assert render(f"{given}, {empty}") == render(given)


def test_a_digest_keeps_a_given_tag_and_reaches_the_test_pod(render):
    objects = render(f"image: {{tag: v2, digest: '{DIGEST}'}}")
    assert objects["Pod", "pdspec-test"]["spec"]["containers"][0]["image"] == f"pdspec:v2@{DIGEST}"


def test_workers_env_takes_the_place_of_the_charts_own_as_in_the_last_release(render):
    names = ["POD_IP", "HOME", "PDSPEC_CLUSTER_TOKEN", "PDSPEC_API_KEY", "HF_TOKEN"]
    given = [{"name": name, "valueFrom": {"secretKeyRef": {"name": "own", "key": name}}} for name in names]
    assert container_of(render(f"workers: {{env: {given}}}"), "decode")["env"] == given


@pytest.mark.parametrize(
    ("networks", "annotation"),
    [("[a, fabric/b@net2]", "a,fabric/b@net2"), ("[{name: a, mtu: 9000}]", '[{"mtu":9000,"name":"a"}]')],
)
def test_secondary_networks_are_attached_to_workers_alone(render, networks, annotation):
    objects = render(f"rdma: {{enabled: true, networks: {networks}}}, decode: {{nodes: 2}}")
    attached = [pod_of(objects, role)["metadata"]["annotations"].get(NETWORKS) for role in ROLES]
    assert attached == [None, annotation, annotation]


@pytest.mark.parametrize(
    ("folder", "path", "source"),
    [
        ("existingClaim: pages", "/hicache", {"persistentVolumeClaim": {"claimName": "pages"}}),
        ("existingClaim: models", "/cache", {"persistentVolumeClaim": {"claimName": "models"}}),
        ("volume: {hostPath: {path: /nvme}}", "/hicache", {"hostPath": {"path": "/nvme"}}),
    ],
)
def test_the_storage_tier_is_on_the_given_volume(render, folder, path, source):
    objects = render(f"cache: {{existingClaim: models}}, hicache: {{size: 1.5, {folder}}}")
    for role in ("prefill", "decode"):
        container = container_of(objects, role)
        assert {"--hicache-size=1.5", f"--hicache-storage-dir={path}"} <= set(container["args"])
        (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == path)
        volumes = pod_of(objects, role)["spec"]["volumes"]
        assert [each for each in volumes if source.items() <= each.items()] == [{"name": name} | source]


@pytest.mark.parametrize(
    ("decode", "folder", "expected"),
    [
        ("", "", (1000, None)),
        ("resources: {requests: {memory: 1Gi}, limits: {memory: 2048Mi}}", "", (2024, 3298)),
        ("resources: {limits: {memory: 1073741824}}", "", (None, 2274)),
        ("resources: {requests: {memory: 0.5Gi}}", "volume: {emptyDir: {medium: Memory}}", (2512, None)),
        ("nodes: 2", "", (500, None)),
        ("resources: {limits: {memory: 64Mi}}", "existingClaim: pages, reserveMemory: false", (None, 64)),
        ("gpus: 0", "existingClaim: pages", (None, None)),
    ],
)
def test_tiers_in_host_memory_are_added_to_a_pods_request_and_limit(render, decode, folder, expected):
    hicache = f"hicache: {{size: 1.048576, {folder}}}"  # 1,000 MiB
    objects = render(f"prefill: {{gpus: 0}}, decode: {{{decode}}}, {hicache}")
    resources = container_of(objects, "decode")["resources"]
    memory = [resources.get(kind, {}).get("memory") for kind in ("requests", "limits")]
    assert memory == [size and f"{size}Mi" for size in expected]


@pytest.mark.parametrize("balancer", ["autoBalance: true", "args: [--auto-balance]"])
def test_workers_that_change_role_share_one_disruption_budget(render, balancer):
    objects = render(f"balancer: {{{balancer}}}")
    assert container_of(objects, "balancer")["args"].count("--auto-balance") == 1
    budgets = {name: each["spec"] for (kind, name), each in objects.items() if kind == "PodDisruptionBudget"}
    assert list(budgets) == ["pdspec-balancer", "pdspec-workers"]
    selector = budgets["pdspec-workers"]["selector"]
    assert selector["matchExpressions"][0]["values"] == ["prefill", "decode"]
    assert selector == objects["NetworkPolicy", "pdspec-workers"]["spec"]["podSelector"]


def test_a_tool_that_only_renders_rolls_the_pods_when_a_secret_changes_and_not_otherwise(render):
    def pods(token):
        objects = render(f"secrets: {{apiKey: key, clusterToken: {token}}}")
        return [pod_of(objects, role) for role in ROLES]

    first = pods("one")
    assert pods("one") == first
    assert all(new != old for new, old in zip(pods("two"), first, strict=True))


@pytest.mark.parametrize(
    ("timeout", "expected"), [("0s", {"request": "0s"}), ("null", {"request": "0s"}), ("''", None)]
)
def test_the_route_reaches_the_balancers_with_no_timeout_on_a_stream(render, timeout, expected):
    values = f"service: {{port: 80}}, httpRoute: {{timeout: {timeout}}}"
    objects = render(values, "-f", f"{CHART}/examples/gateway.yaml")
    route = objects["HTTPRoute", "pdspec"]["spec"]
    assert names(route["parentRefs"]) == ["public"]
    (rule,) = route["rules"]
    assert rule["backendRefs"] == [{"name": "pdspec", "port": objects["Service", "pdspec"]["spec"]["ports"][0]["port"]}]
    assert rule.get("timeouts") == expected


def test_the_service_monitor_selects_every_service(render):
    values = "commonLabels: {release: a}, serviceMonitor: {enabled: true, labels: {release: prometheus}}"
    objects = render(values, "--set", EVERYTHING)
    monitor = objects["ServiceMonitor", "pdspec"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    services = [each["metadata"]["labels"] for (kind, _), each in objects.items() if kind == "Service"]
    assert len(services) == 3
    for labels in services:
        assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
