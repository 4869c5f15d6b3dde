"""Placement, KV transfer, idleness, leaks, chaos and a network partition."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import chaos, servers
from pdspec.cache.pool import allocate
from pdspec.core.config import TransferConfig
from pdspec.launch.flag_values import count
from pdspec.transfer.select import ucx_settings
from tests.support import checkpoints
from tests.support.chaos import BODIES, outputs_of
from tests.support.client import Client, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated
from tests.support.processes import Process

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HOSTS = {"prefill": "10.9.0.2", "decode": "10.9.0.3", "balancer": "10.9.0.4"}


def placement(folder: Path) -> None:
    """Five chats of four turns, in a shuffled order, on two workers of each role."""
    for policy in ("round_robin", "cache_aware"):
        with _up(f"--model {SMALL} {PLAIN} --prefill 2 --decode 2 --policy {policy}") as (cluster, _):
            chats = [random_prompt(300, seed) for seed in range(5)]
            metas = []
            for turn in range(4):
                for chat in random.Random(turn).sample(chats, len(chats)):
                    response = cluster.generate(chat, 16)
                    chat += response["output_ids"] + random_prompt(40, turn)
                    if turn > 0:
                        metas.append(response["meta_info"])
        ttfts = [meta["queued_seconds"] + meta["prefilling_seconds"] for meta in metas]
        cached = sum(meta["cached_tokens"] for meta in metas)
        total = sum(meta["prompt_tokens"] for meta in metas)
        print(
            f"{policy}: later turns are {cached / total:.0%} cached, with a time to first token of "
            f"{1e3 * statistics.mean(ttfts):.0f} ms"
        )


def transfer(folder: Path) -> None:
    """An 8,000-token prompt in one chunk and in chunks of 512, beside a bare NIXL read of its KV."""
    waits = {}
    for chunk in (8000, 512):
        flags = f"--model {SMALL} {PLAIN} --max-total-tokens 32768 --disable-radix-cache"
        with _up(f"{flags} --chunked-prefill-size {chunk}") as (cluster, _):
            responses = [cluster.generate(random_prompt(8000, seed), 2) for seed in range(4)]
            size = cluster.total("handoff_bytes") // len(responses)
        # The first is left out, as it touches the pools' memory.
        seconds = [response["meta_info"]["transferring_seconds"] for response in responses[1:]]
        waits[chunk] = statistics.median(seconds)
    unchunked = waits[8000]
    streamed = waits[512]
    pages = 8000 // 16
    raw = _raw_nixl(pages, size // pages)
    print(
        f"{size / 1e6:.0f} MB in one piece: {1e3 * unchunked:.1f} ms, "
        f"{size / unchunked / raw:.0%} of NIXL's {raw / 1e9:.1f} GB/s"
    )
    print(f"Streamed, the wait after the last chunk is {1e3 * streamed:.1f} ms, {streamed / unchunked:.2f} of that")


def idle(folder: Path) -> None:
    with servers.start([*servers.PDSPEC, "up"]) as server:
        Client(server.url).ids("Hello")
        share = server.idle_share_of_a_core()
        print(f"Ready after {server.start_seconds:.1f} s; idle at {share:.1%} of a core")


def leaks(folder: Path) -> None:
    """20,000 one-page requests. The trie is kept small, as it grows by design until it is full."""
    flags = f"--model {_tiny(folder)} --max-total-tokens 2048 --threads 1 --log-level warning"
    with _up(f"{flags} --speculative-ngram-capacity 10000") as (cluster, server):
        for done in range(4000, 20001, 4000):
            seeds = range(done - 4000, done)
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(lambda seed: cluster.ids(random_prompt(9, seed), 2), seeds))
            cluster.wait_idle()
            uses = [
                f"{process.memory_info().rss / 1e6:.0f} MB and {process.num_fds()} descriptors;"
                for process in server.processes()
            ]
            print(done, *uses, flush=True)


def partition(folder: Path) -> None:
    """Each role in its own network namespace, with KV over UCX's TCP."""
    if subprocess.check_output(["ip", "-o", "link", "show", "up"]).splitlines():
        raise SystemExit("run `partition` as root, inside `unshare --net`")
    model = _tiny(folder)
    _ip("link set lo up")
    _ip("link add hub type bridge")
    _ip("addr add 10.9.0.1/24 dev hub")
    _ip("link set hub up")
    expected = _undisturbed(model)
    with contextlib.ExitStack() as stack:
        serve = f"serve --model {model} --max-total-tokens 4096 --threads 1"
        for role in ("prefill", "decode"):
            _start_in_namespace(stack, role, f"{serve} --disaggregation-mode {role}")
        peers = f"--prefill http://{_HOSTS['prefill']}:8000 --decode http://{_HOSTS['decode']}:8000"
        balancer = _start_in_namespace(stack, "balancer", f"lb {peers} --local-prefill-tokens 0")
        balancer.wait_ready()

        def healthy() -> bool:
            return len(balancer.workers()) == 2 and not balancer.ok("/server_info")["problems"]

        for role, seconds in (("prefill", 2), ("decode", 2), ("prefill", 12), ("decode", 12)):
            wait_until(healthy, 90)
            balancer.ok("/flush_cache")
            with ThreadPoolExecutor(1) as pool:
                moved = balancer.total("handoff_bytes")
                responses = pool.submit(balancer.all_at_once, BODIES)
                wait_until(lambda moved=moved: balancer.total("handoff_bytes") > moved)
                _ip(f"link set {role} nomaster")
                time.sleep(seconds)
                _ip(f"link set {role} master hub")
                assert [outputs_of(response) for response in responses.result()] == expected
            print(
                f"{role} cut off for {seconds} s: every response is right; "
                f"{balancer.metric('failovers_total'):.0f} fail-overs so far",
                flush=True,
            )
        wait_until(healthy, 90)
        balancer.wait_idle(60)
        print("Healed with no restart, and no page is held")


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def _start_in_namespace(stack: contextlib.ExitStack, role: str, command: str) -> Process:
    """The namespace joins the bridge `hub` through an interface that is named after the role."""
    space = f"pdspec-{os.getpid()}-{role}"
    host = _HOSTS[role]
    _ip(f"netns add {space}")
    stack.callback(_ip, f"netns delete {space}")
    _ip(f"link add {role} type veth peer name eth0 netns {space}")
    _ip(f"link set {role} master hub up")
    _ip(f"-n {space} addr add {host}/24 dev eth0")
    _ip(f"-n {space} link set eth0 up")
    _ip(f"-n {space} link set lo up")
    inside = ["ip", "netns", "exec", space]
    environment = {"UCX_TLS": "tcp"}
    process = Process(f"pdspec {command} --host {host}", 8000, None, environment, host, inside)
    stack.callback(process.process.kill)
    return process


def _undisturbed(model: str) -> list:
    with colocated(model, PLAIN) as plain:
        return [outputs_of(response) for response in plain.all_at_once(BODIES)]


def _tiny(folder: Path) -> str:
    return checkpoints.save(folder / "tiny", checkpoints.random_model())


@contextlib.contextmanager
def _up(flags: str):
    with servers.start([*servers.PDSPEC, "up", *flags.split()]) as server:
        yield Client(server.url), server


def _serve_pages(pages: int, size: int, pipe) -> None:
    from pdspec.transfer.nixl import NixlTransport

    transport = NixlTransport(allocate(pages, size, torch.device("cpu")).fill_(1), "source", "")
    pipe.send((transport._own, transport._agent.getLocalMD()))
    pipe.recv()


def _raw_nixl(pages: int, size: int) -> float:
    from pdspec.transfer.nixl import NixlTransport, nixl

    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=_serve_pages, args=[pages, size, theirs], daemon=True).start()
    receiver = NixlTransport(allocate(pages, size, torch.device("cpu")), "receiver", "")
    agent = receiver._agent
    source, metadata = pipe.recv()
    pools = (receiver._own, source)
    lists = [nixl.nixlXferDList(pool.memory, pool.describe(range(pages), [(0, size)])) for pool in pools]
    handle = agent.createXferReq(nixl.NIXL_READ, *lists, agent.loadRemoteMD(metadata), b"", [])
    times = []
    for _ in range(8):
        began = time.perf_counter()
        status = agent.postXferReq(handle, b"")
        while status == nixl.NIXL_IN_PROG:
            status = agent.getXferStatus(handle)
        times.append(time.perf_counter() - began)
    pipe.send("done")
    return pages * size / statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {each.__name__: each for each in (placement, transfer, idle, leaks, partition)}
    parser.add_argument("names", nargs="+", choices=[*benchmarks, *chaos.MODELS])
    parser.add_argument("--faults", type=count, default=200, help="of a chaos run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=7, help="of a chaos run's faults")
    args = parser.parse_args()
    for name, model in chaos.MODELS.items():
        benchmarks[name] = functools.partial(chaos.run, model, args.faults, args.seed)
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            if name != "partition":
                os.environ |= ucx_settings(TransferConfig())
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
