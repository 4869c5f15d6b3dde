"""Which worker encodes an image, and what happens when one is lost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree, split
from tests.support.pictures import noise, question
from tests.support.processes import Process

CHAT = "/v1/chat/completions"
PICTURE = noise(32, 28)
CACHED_ROUTE = "--local-prefill-tokens 256"


def tokens(server, body):
    return [choice["token_ids"] for choice in server.ok(CHAT, body)["choices"]]


def encoded(cluster):
    return [engine.stats.encoded_images for engine in cluster.engines]


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5-vl"])
def test_prefill_alone_runs_the_tower_and_once_for_all_questions_and_choices(case, name):
    """The questions part within the page that the image ends in, so decode's cache never has all of it."""
    target = case(name).target
    bodies = [question(PICTURE, text) for text in ("Why?", "How?", "Why?")]
    bodies += [question(PICTURE, n=3, temperature=1, seed=1), question("First", PICTURE)]
    with colocated(target, f"{PLAIN} --disable-radix-cache") as plain:
        expected = [tokens(plain, body) for body in bodies]
    with split(target, balancer=CACHED_ROUTE) as cluster:
        assert [tokens(cluster, body) for body in bodies] == expected
        assert encoded(cluster) == [1, 0]
        assert cluster.metric("encoded_images_total", role="prefill") == 1


def test_a_file_crosses_once_and_a_later_turn_stays_on_decode(case, monkeypatch):
    with split(case("qwen3-vl").target, "--page-size 4", balancer=CACHED_ROUTE) as cluster:
        files = []
        for client in cluster.registry.clients:

            def send(command, client=client, send=client.send):
                if hasattr(command, "file"):
                    files.append(client.info.role)
                send(command)

            monkeypatch.setattr(client, "send", send)
        body = question(PICTURE, "Why?", tokens=2)
        cluster.ok(CHAT, body)
        body["messages"] += [{"role": "assistant", "content": "So"}]
        cluster.ok(CHAT, body)
        assert files == ["prefill"]
        assert cluster.metric("placements_total", route="cached") == 1


def test_placement_finds_the_worker_that_has_an_image_or_its_pages(case):
    pictures = [noise(32, 28, seed) for seed in range(6)]
    with split(case("qwen3-vl").target, counts=(3, 1)) as cluster:
        for opening in ("", "Now look at", "And again"):  # which leave no page in common
            for picture in pictures:
                tokens(cluster, question(opening, picture, tokens=2))
        assert sum(encoded(cluster)) == len(pictures)


def test_salts_keep_images_apart_and_a_flush_forgets_them(case):
    with split(case("qwen3-vl").target) as cluster:
        responses = [tokens(cluster, question(PICTURE, cache_salt=salt)) for salt in ("a", "b", "a")]
        assert encoded(cluster) == [2, 0]
        cluster.ok("/flush_cache", {})
        assert responses == [tokens(cluster, question(PICTURE, cache_salt="a"))] * 3
        assert encoded(cluster) == [3, 0]


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5-vl"])
@pytest.mark.parametrize("moment", ["preprocessing", "encoding", "prefilling", "decoding"])
def test_losing_a_worker_at_any_moment_changes_no_token(case, name, moment):
    """The last prefill worker is lost, so decode's own tower takes over. Or one of two decode workers is."""
    written = case(name)
    flags = f"{fixed_tree(written.draft)} {written.draft_flags} --chunked-prefill-size 16 --page-size 4"
    body = question(noise(20, 24), "or", noise(12, 8), tokens=30, temperature=1, seed=2)
    with colocated(written.target, PLAIN) as plain:
        expected = tokens(plain, body)

    with split(written.target, flags, counts=(1, 2)) as cluster:
        calls = []
        lock = threading.Lock()

        def die_at_second_call(index, owner, method):
            original = getattr(owner, method)

            def call(*arguments):
                with lock:
                    calls.append(index)
                    if len(calls) == 2:
                        cluster.kill(index)
                return original(*arguments)

            setattr(owner, method, call)

        prefill = cluster.engines[0]
        if moment == "decoding":
            for index in (1, 2):
                die_at_second_call(index, cluster.engines[index]._runner, "begin")
        elif moment == "prefilling":
            die_at_second_call(0, prefill._runner, "begin")
        else:
            die_at_second_call(0, prefill._encoder._tower, "encode" if moment == "encoding" else "preprocess")
        assert tokens(cluster, body) == expected
        assert len(cluster.registry.clients) == 2
        assert sum(encoded(cluster)[1:]) == (0 if moment == "decoding" else 2)


def test_real_processes_with_two_ranks_are_killed_in_turn_under_requests_with_images(case):
    written = case("qwen3.5-vl")
    flags = f"--model {written.target} --max-total-tokens 2048 --threads 1 --chunked-prefill-size 16 --tp-size 2"
    body = question(noise(20, 24), "or", noise(12, 8), tokens=60, temperature=1, seed=2)

    def worker(role):
        return Process(f"pdspec serve {flags} --disaggregation-mode {role}")

    with worker("prefill") as prefill, worker("decode") as first, worker("decode") as second:
        urls = f"--prefill {prefill.url} --decode {first.url} {second.url}"
        with Process(f"pdspec lb {urls} --local-prefill-tokens 0") as balancer, ThreadPoolExecutor(8) as pool:
            for each in (prefill, first, second, balancer):
                each.wait_ready()
            expected = tokens(balancer, body)
            for victim in (prefill, first):
                failovers = balancer.metric("failovers_total")
                # Under new salts, so that each one's images are encoded afresh.
                bodies = [body | {"cache_salt": f"{victim.port} {index}"} for index in range(8)]
                responses = pool.map(lambda each: tokens(balancer, each), bodies)
                wait_until(lambda victim=victim: victim.workers()[0]["running_requests"])
                victim.process.kill()
                assert list(responses) == [expected] * len(bodies)
                assert balancer.metric("failovers_total") > failovers
            assert second.total("encoded_images") > 0
            balancer.wait_idle()
