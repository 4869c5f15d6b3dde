"""The chart's containers as local processes, with their own commands, environment and probes.

Each pod has a loopback address of its own, and a file stands in for the cluster's DNS.
"""

import base64
import contextlib
import copy
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from checks.published import DEEPSEEK_V3, write_config
from pdspec.launch.cli import main
from tests.deploy.manifests import CHART, EXAMPLES, ROLES, TWO_NODES, by_name, container_of
from tests.support.client import Client, generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated
from tests.support.processes import free_port

RESOLVER = """
import json, os, socket
real = socket.getaddrinfo

def resolve(host, *args, **options):
    if not str(host).endswith(".svc"):
        return real(host, *args, **options)
    with open(os.environ["TEST_DNS"]) as file:
        addresses = json.load(file).get(host)
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [entry for address in addresses for entry in real(address, *args, **options)]

socket.getaddrinfo = resolve
"""


def expand(words, variables):
    return [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in words]


class Kubelet(contextlib.ExitStack):
    def __init__(self, run, folder):
        super().__init__()
        self.pods = {}  # by address: the pod's template and its process
        self.port = free_port()
        self._pod_names = {}
        self._run = run
        self._folder = folder
        self._addresses = (f"127.0.0.{n}" for n in itertools.count(10))
        self._settings = f"workers.port={free_port()},balancer.host=127.0.0.1"
        self._settings += f",balancer.port={self.port},service.port={self.port}"
        (folder / "sitecustomize.py").write_text(RESOLVER)

    def apply(self, model, *settings):
        values = ",".join([self._settings, f"model.path={model}", *settings])
        values += ",model.args={--max-total-tokens=2048,--threads=1}"
        values += ",secrets.apiKey=key,secrets.clusterToken=token"
        example = "helm/pdspec/examples/cpu.yaml"
        command = ["helm", "template", "pdspec", "helm/pdspec", "-f", example, "--set", values]
        self.objects = by_name(yaml.safe_load_all(self._run(*command)))

    def launch(self, spec, address, **injected):
        (container,) = spec["containers"]
        # What Kubernetes gives every pod near a Service named pdspec, unless told not to.
        environment = {"PDSPEC_PORT": "tcp://10.0.0.1:8000", "PDSPEC_SERVICE_HOST": "10.0.0.1"} | injected
        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                data = self.objects["Secret", secret["name"]]["data"]
                if secret["key"] in data or not secret["optional"]:
                    environment[variable["name"]] = base64.b64decode(data[secret["key"]]).decode()
            elif source:
                environment[variable["name"]] = address
            else:
                value = variable["value"].replace("/cache", str(self._folder))
                environment[variable["name"]] = value
        assert container["command"][0] == "pdspec"
        words = expand(container["command"] + container["args"], environment)
        words = [word.replace("=/hicache", f"={self._folder}") for word in words]
        environment |= {"PYTHONPATH": str(self._folder), "TEST_DNS": str(self._folder / "dns")}
        process = subprocess.Popen([sys.executable, "-m", *words], env=os.environ | environment)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start(self, component):
        template = self.objects["Deployment", f"pdspec-{component}"]["spec"]["template"]
        address = "127.0.0.1" if component == "balancer" else next(self._addresses)
        self.pods[address] = template, None
        self._publish()
        self.pods[address] = template, self.launch(template["spec"], address)
        return address

    def start_group(self, role):
        """As the LeaderWorkerSet controller does. Gives the pods' addresses."""
        group = self.objects["LeaderWorkerSet", f"pdspec-{role}-group"]["spec"]["leaderWorkerTemplate"]
        addresses = [next(self._addresses) for _ in range(group["size"])]
        leader = f"pdspec-{role}-group-0.default.svc"
        for index, address in enumerate(addresses):
            template = copy.deepcopy(group["workerTemplate"])
            template["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/worker-index"] = str(index)
            process = self.launch(template["spec"], address, LWS_LEADER_ADDRESS=leader, LWS_WORKER_INDEX=str(index))
            self.pods[address] = template, process
        # DNS learns of a pod only after it has started.
        time.sleep(3)
        self._pod_names[leader] = addresses[:1]
        self._publish()
        return addresses

    def wait_ready(self, address):
        (container,) = self.pods[address][0]["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for kind in ("startup", "readiness", "liveness"):
            probe = container[f"{kind}Probe"]["httpGet"]
            client = Client(f"http://{address}:{ports[probe['port']]}")
            wait_until(functools.partial(client.ready, probe["path"]), 120)

    def stop(self, address):
        template, process = self.pods.pop(address)
        self._publish()
        process.terminate()
        assert process.wait(template["spec"]["terminationGracePeriodSeconds"]) == 0

    def _publish(self):
        names = dict(self._pod_names)
        for (kind, name), each in self.objects.items():
            if kind != "Service":
                continue
            names[f"{name}.default.svc"] = [
                address
                for address, (template, _) in self.pods.items()
                if each["spec"]["selector"].items() <= template["metadata"]["labels"].items()
            ]
        (self._folder / "new").write_text(json.dumps(names))
        (self._folder / "new").replace(self._folder / "dns")


def test_they_serve_and_change_model_under_load_in_either_order_of_roles(run, tmp_path, tiny, tiny_draft):
    outputs = {}
    for model in (tiny, tiny_draft):
        with colocated(model, PLAIN) as server:
            outputs[model] = server.ids("Hello", 100)
    with Kubelet(run, tmp_path) as kubelet, ThreadPoolExecutor(2) as pool:
        kubelet.apply(tiny)
        pods = {component: kubelet.start(component) for component in ("balancer", "prefill", "decode")}
        for address in pods.values():
            kubelet.wait_ready(address)
        client = Client(f"http://127.0.0.1:{kubelet.port}", "key")
        done = threading.Event()
        assert Client(client.url).call("/v1/models")[0] == 401
        assert kubelet.launch(kubelet.objects["Pod", "pdspec-test"]["spec"], "").wait(60) == 0

        def load():
            while not done.is_set():
                assert client.ids("Hello", 100) in outputs.values()

        loads = [pool.submit(load) for _ in range(2)]
        try:
            for model, order in ((tiny_draft, ("prefill", "decode")), (tiny, ("decode", "prefill"))):
                kubelet.apply(model)
                for role in order:
                    new = kubelet.start(role)
                    kubelet.wait_ready(new)
                    # In place of minReadySeconds.
                    wait_until(lambda new=new: any(new in each["url"] for each in client.workers()))
                    kubelet.stop(pods[role])
                    pods[role] = new
                assert client.ids("Hello", 100) == outputs[model]
                wait_until(lambda: client.total("handoff_bytes"))
        finally:
            done.set()
        for each in loads:
            each.result()
        assert client.metric("answers_total", outcome="error") == 0


def test_a_worker_of_two_pods_serves_and_stops_as_one(run, tmp_path, tiny):
    with colocated(tiny, f"{PLAIN} --dtype float32") as server:
        expected = server.ids("Hello")
    with Kubelet(run, tmp_path) as kubelet:
        kubelet.apply(tiny, "decode.nodes=2", f"workers.joinPort={free_port()}", "model.dtype=float32")
        others = [kubelet.start("balancer"), kubelet.start("prefill")]
        group = kubelet.start_group("decode")
        for address in others + group:
            kubelet.wait_ready(address)
        assert json.loads((tmp_path / "dns").read_text())["pdspec-decode.default.svc"] == group[:1]
        client = Client(f"http://127.0.0.1:{kubelet.port}", "key")
        wait_until(lambda: len(client.workers()) == 2 and not client.ok("/server_info")["problems"])
        assert client.ids("Hello") == expected
        assert client.total("handoff_bytes") > 0 == client.total("handoff_failures")

        # Both pods of a deleted group get SIGTERM, and a response under way still ends.
        stream = client.stream("/generate", generate_body("Hello", 400))
        next(event for event in stream if len(event["output_ids"]) > 5)
        processes = [kubelet.pods[address][1] for address in reversed(group)]
        for process in processes:
            process.terminate()
            time.sleep(0.1)
        assert len(list(stream)[-1]["output_ids"]) == 400
        assert [process.wait(60) for process in processes] == [0, 0]


def test_a_pod_that_changes_role_is_still_found_and_the_pods_share_the_storage_tier(run, tmp_path, tiny):
    def roles():
        return {worker["url"].split("//")[1].split(":")[0]: worker["role"] for worker in client.workers()}

    def storage(counter):
        return sum(tier[counter] for worker in client.workers() for tier in worker["cache_tiers"])

    with Kubelet(run, tmp_path) as kubelet:
        kubelet.apply(tiny, "balancer.autoBalance=true", "hicache.size=1", "hicache.existingClaim=pages")
        balancer, prefill, *decode = map(kubelet.start, ["balancer", "prefill", "decode", "decode"])
        for address in (balancer, prefill, *decode):
            kubelet.wait_ready(address)
        client = Client(f"http://127.0.0.1:{kubelet.port}", "key")
        wait_until(lambda: len(roles()) == 3 and not client.ok("/server_info")["problems"])
        prompt = random_prompt(200)
        client.ids(prompt, 1)  # only prefill sees a request for one token
        wait_until(lambda: storage("used_bytes"))
        kubelet.stop(prefill)

        wait_until(lambda: sorted(roles().values()) == ["decode", "prefill"], 60)
        assert sorted(roles()) == decode == json.loads((tmp_path / "dns").read_text())["pdspec-decode.default.svc"]
        for address in decode:
            kubelet.wait_ready(address)
        assert len(client.ids(prompt)) == 24
        wait_until(lambda: storage("read_tokens"))


def commands(run, *values):
    """The command lines of the balancer, and of each role's first pod."""
    objects = by_name(yaml.safe_load_all(run("helm", "template", "pdspec", CHART, *values)))
    variables = {"POD_IP": "127.0.0.1", "LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_WORKER_INDEX": "0"}
    containers = [container_of(objects, role) for role in ROLES]
    return [expand(each["command"][1:] + each["args"], variables) for each in containers]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_examples_commands_are_accepted_with_tiers_and_automatic_roles(run, example):
    more = "balancer.autoBalance=true,hicache.size=64,hicache.existingClaim=pages"
    assert [main([*command, "--dry-run"]) for command in commands(run, "-f", example, "--set", more)] == [0, 0, 0]


def test_the_two_node_example_fits_its_gpus_in_fp8(run, tmp_path, capsys):
    model = write_config(tmp_path, DEEPSEEK_V3).path
    *_, decode = commands(run, "-f", TWO_NODES, "--set", f"model.path={model}")
    assert {"--nnodes=2", "--speculative-algorithm=MTP"} <= set(decode)
    assert main([*decode, "--dry-run", "--device-memory=80GB"]) == 0
    assert "--tp-size 16 --ep-size 16, in bfloat16, weights fp8" in capsys.readouterr().out


def test_an_absent_rdma_device_fails_the_launch(run):
    *_, decode = commands(run, "-f", f"{CHART}/examples/llama-8b-eagle3-rdma.yaml")
    result = run(sys.executable, "-m", "pdspec", *decode, "--port=0", "--disaggregation-ib-device=absent0", check=False)
    assert result.returncode == 2
    assert "no RDMA device absent0" in result.stderr
