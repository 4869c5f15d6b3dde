"""Placement, the hand-over, idleness, leaks, chaos and a partition: `python -m benchmarks.cluster NAME...`."""

import argparse
import contextlib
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

from benchmarks import servers
from pdspec.cache.pool import allocate
from pdspec.core.config import TransferConfig
from pdspec.transfer.select import ucx_settings
from tests.support import checkpoints
from tests.support.chaos import BODIES, FAULTS, Chaos, answer
from tests.support.client import Client, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree
from tests.support.processes import Process

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def placement(folder: Path) -> None:
    """Five chats of four turns, in a shuffled order, on two workers of each role."""
    for policy in ("round_robin", "cache_aware"):
        with _up(f"--model {SMALL} {PLAIN} --prefill 2 --decode 2 --policy {policy}") as cluster:
            chats, metas = [random_prompt(300, seed) for seed in range(5)], []
            for turn in range(4):
                for chat in random.Random(turn).sample(chats, len(chats)):
                    reply = cluster.generate(chat, 16)
                    chat += reply["output_ids"] + random_prompt(40, turn)
                    metas += [reply["meta_info"]] * (turn > 0)
            waits = [meta["queued_seconds"] + meta["prefilling_seconds"] for meta in metas]
            hits = sum(meta["cached_tokens"] for meta in metas) / sum(meta["prompt_tokens"] for meta in metas)
            print(
                f"{policy}: later turns are {hits:.0%} cached, with the first token after "
                f"{1e3 * statistics.mean(waits):.0f} ms"
            )


def handover(folder: Path) -> None:
    """A prompt of 8,000 tokens in one chunk and in chunks of 512, beside one plain NIXL read of as many pages."""
    waits = {}
    for chunk in (8000, 512):
        flags = f"--model {SMALL} {PLAIN} --max-total-tokens 32768 --disable-radix-cache --chunked-prefill-size {chunk}"
        with _up(flags) as cluster:
            replies = [cluster.generate(random_prompt(8000, seed), 2) for seed in range(4)]
            size = cluster.total("handoff_bytes") // len(replies)
        # The first is left out, as it touches the pools' memory.
        waits[chunk] = statistics.median(reply["meta_info"]["transferring_seconds"] for reply in replies[1:])
    whole, streamed, raw = waits[8000], waits[512], _raw_nixl(8000 // 16, size // (8000 // 16))
    print(f"{size / 1e6:.0f} MB whole: {1e3 * whole:.1f} ms, {size / whole / raw:.0%} of NIXL's {raw / 1e9:.1f} GB/s")
    print(f"Streamed, the wait after the last chunk is {1e3 * streamed:.1f} ms, {streamed / whole:.2f} of that")


def idle(folder: Path) -> None:
    with servers.start([*servers.PDSPEC, "up"]) as server:
        Client(server.url).ids("Hello")
        print(f"Ready after {server.start_seconds:.1f} s; idle at {server.idle_share_of_a_core():.1%} of a core")


def leaks(folder: Path) -> None:
    """20,000 one-page requests. The trie is kept small, as it grows by design until it is full."""
    with _up(
        f"--model {_tiny(folder)} --max-total-tokens 2048 --threads 1 --speculative-ngram-capacity 10000 "
        "--log-level warning"
    ) as cluster:
        for done in range(4000, 20001, 4000):
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(lambda seed: cluster.ids(random_prompt(9, seed), 2), range(done - 4000, done)))
            cluster.wait_idle()
            print(
                done,
                *(f"{p.memory_info().rss / 1e6:.0f} MB and {p.num_fds()} descriptors;" for p in cluster.family()),
                flush=True,
            )


def chaos(folder: Path) -> None:
    model, draft = _tiny(folder), checkpoints.save(folder / "draft", checkpoints.random_model(noise=0.15))
    with colocated(model, PLAIN) as plain:
        expected = [answer(reply) for reply in plain.all_at_once(BODIES)]
    with (
        Path(os.devnull).open("w") as logs,
        contextlib.redirect_stdout(logs),
        Chaos(model, fixed_tree(draft), seed=7) as run,
    ):
        run.run(expected, random.Random(7).choices(FAULTS, [4, 2, 3, 1], k=50), requests=2000)
        moved = run.balancer.metric("failovers_total")
    print(f"Every answer was the undisturbed one, and no page is held: {dict(run.counts)}, {moved:.0f} fail-overs")
    print("Noticed within:", *(f"{fault} {max(times):.2f} s;" for fault, times in run.noticed.items()))


def partition(folder: Path) -> None:
    """Each role in its own network namespace, with KV over UCX's TCP. Run it as root, inside `unshare --net`."""
    assert len(subprocess.check_output(["ip", "-o", "link", "show", "up"]).splitlines()) == 0, (
        "run it in `unshare --net`"
    )
    model, hosts = _tiny(folder), {"prefill": "10.9.0.2", "decode": "10.9.0.3", "balancer": "10.9.0.4"}

    def ip(*commands: str) -> None:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    ip("link set lo up", "link add hub type bridge", "addr add 10.9.0.1/24 dev hub", "link set hub up")
    with colocated(model, PLAIN) as plain:
        expected = [answer(reply) for reply in plain.all_at_once(BODIES)]
    with contextlib.ExitStack() as stack:
        for role, host in hosts.items():
            space = f"pdspec-{os.getpid()}-{role}"
            ip(
                f"netns add {space}",
                f"link add {role} type veth peer name eth0 netns {space}",
                f"link set {role} master hub up",
            )
            stack.callback(ip, f"netns delete {space}")
            ip(f"-n {space} addr add {host}/24 dev eth0", f"-n {space} link set eth0 up", f"-n {space} link set lo up")
            command = f"serve --model {model} --max-total-tokens 4096 --threads 1 --disaggregation-mode {role}"
            if role == "balancer":
                command = (
                    f"lb --prefill http://{hosts['prefill']}:8000 --decode http://{hosts['decode']}:8000 "
                    "--local-prefill-tokens 0"
                )
            process = Process(
                f"pdspec {command} --host {host}", 8000, None, {"UCX_TLS": "tcp"}, host, ["ip", "netns", "exec", space]
            )
            stack.callback(process.process.kill)
        process.wait_ready()
        for role, seconds in (("prefill", 2), ("decode", 2), ("prefill", 12), ("decode", 12)):
            wait_until(lambda: len(process.workers()) == 2 and not process.ok("/server_info")["problems"], 90)
            process.ok("/flush_cache")
            with ThreadPoolExecutor(1) as pool:
                moved, replies = process.total("handoff_bytes"), pool.submit(process.all_at_once, BODIES)
                wait_until(lambda moved=moved: process.total("handoff_bytes") > moved)
                ip(f"link set {role} nomaster")
                time.sleep(seconds)
                ip(f"link set {role} master hub")
                assert [answer(reply) for reply in replies.result()] == expected
            print(
                f"{role} cut off for {seconds} s: every answer is right; "
                f"{process.metric('failovers_total'):.0f} fail-overs so far",
                flush=True,
            )
        wait_until(lambda: len(process.workers()) == 2 and not process.ok("/server_info")["problems"], 90)
        process.wait_idle(60)
        print("Healed with no restart, and no page is held")


def _tiny(folder: Path) -> str:
    return checkpoints.save(folder / "tiny", checkpoints.random_model())


@contextlib.contextmanager
def _up(flags: str):
    with servers.start([*servers.PDSPEC, "up", *flags.split()]) as server:
        cluster = Client(server.url)
        cluster.family = server.family
        yield cluster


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
    sink, (source, metadata), times = (
        NixlTransport(allocate(pages, size, torch.device("cpu")), "sink", ""),
        pipe.recv(),
        [],
    )
    lists = [pool.describe(range(pages), [(0, size)]) for pool in (sink._own, source)]
    handle = sink._agent.createXferReq(nixl.NIXL_READ, *lists, sink._agent.loadRemoteMD(metadata), b"", [])
    for _ in range(8):
        began, status = time.perf_counter(), sink._agent.postXferReq(handle, b"")
        while status == nixl.NIXL_IN_PROG:
            status = sink._agent.getXferStatus(handle)
        times.append(time.perf_counter() - began)
    pipe.send("done")
    return pages * size / statistics.median(times[1:])


def main() -> None:
    benchmarks = {each.__name__: each for each in (placement, handover, idle, leaks, chaos, partition)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(benchmarks))
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            if name != "partition":
                os.environ |= ucx_settings(TransferConfig())
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
