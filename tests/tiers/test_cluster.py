"""Tiers as an operator meets them: flags, processes that are killed, the split, placement and metrics."""

import contextlib
import logging
import signal
import threading
from pathlib import Path

import pytest

from pdspec.core.config import TierConfig
from pdspec.core.errors import ConfigError
from pdspec.launch.cli import main
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config, note_idle_flags
from tests.support import checkpoints, language
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, fixed_tree, make_config, split
from tests.support.processes import Process
from tests.support.tiers import bytes_in, files_in, wait_until_written, with_tiers

CHATS = [random_prompt(97, seed) for seed in range(6)]
SMALL_POOL = "--max-total-tokens 256"


def turn(server, prompt):
    response = server.generate(prompt, 12, temperature=20, sampling_seed=1)
    return response["output_ids"], response["meta_info"]["spec_verify_ct"], response["meta_info"]["cached_tokens"]


@pytest.fixture(scope="module")
def expected(tiny, tiny_draft):
    with colocated(tiny, f"{fixed_tree(tiny_draft)} --disable-radix-cache") as server:
        return [turn(server, chat)[:2] for chat in CHATS]


def test_a_split_cluster_reads_back_on_both_sides_reports_it_and_flushes(tiny, tiny_draft, expected, tmp_path):
    with split(tiny, f"{fixed_tree(tiny_draft)} {SMALL_POOL} --hicache-storage-dir {tmp_path}") as cluster:
        for cached in (0, 96):
            for chat, (tokens, steps) in zip(CHATS, expected, strict=True):
                assert turn(cluster, chat) == (tokens, steps, cached)
                cluster.wait_idle()
                for engine in cluster.engines:
                    wait_until_written(engine)
        for worker in cluster.workers():
            (tier,) = worker["cache_tiers"]
            assert (tier["name"], tier["problem"]) == ("storage", "")
            assert 0 < tier["used_bytes"] < tier["capacity_bytes"]
            assert tier["read_tokens"] == cluster.metric("tier_read_tokens_total", worker=worker["url"]) > 0
        assert cluster.metric("tier_written_bytes_total", tier="storage") > 0 == cluster.metric("tier_problem")
        cluster.ok("/flush_cache")
        assert files_in(tmp_path) == []
        assert turn(cluster, CHATS[0])[2] == 0


@pytest.mark.parametrize("tier", ["host", "own folders"])
def test_a_chat_goes_back_to_the_worker_whose_tier_has_it(tiny, tier, tmp_path):
    config = make_config(tiny, f"{PLAIN} --max-total-tokens 128")
    if tier == "host":
        configs = [with_tiers(config, size=10**8, host=True)] * 3
    else:
        configs = [with_tiers(config, tmp_path / name) for name in "abc"]
    chats = [random_prompt(97, seed) for seed in range(12)]
    with Cluster(configs) as cluster:
        for cached in (0, 96):
            for chat in chats:
                assert turn(cluster, chat)[2] == cached
                cluster.wait_idle()
                for engine in cluster.engines:
                    wait_until_written(engine)


def test_workers_that_share_a_folder_count_each_others_prefixes_once_they_are_computed(tiny, tmp_path):
    config = make_config(tiny, PLAIN)
    configs = [with_tiers(config, tmp_path / name) for name in ("shared", "shared", "own")]
    with Cluster(configs) as cluster:
        by_url = {client.url: client.prefixes for client in cluster.registry.clients}
        writer, sharer, stranger = (by_url[url] for url in cluster.urls)
        keys = [1, 2, 3, 4]
        writer.add(keys)
        assert sharer.cached_tokens(keys) == 0
        writer.add_computed(keys)
        assert writer.worth(keys) > sharer.worth(keys) > stranger.worth(keys) == 0


def test_a_worker_of_two_ranks_that_is_killed_in_mid_write_leaves_its_pages(tiny, tiny_draft, tmp_path):
    bound = 0.003
    command = f"pdspec serve --model {tiny} {fixed_tree(tiny_draft)} {SMALL_POOL} --threads 1 --tp-size 2"
    command += f" --hicache-storage-dir {tmp_path} --hicache-size {bound}"

    def is_stopped_in_mid_write():
        for process in ranks:
            process.send_signal(signal.SIGSTOP)
        wait_until(lambda: all(thread_states(process) <= {"T"} for process in ranks))
        if any(path.suffix == ".tmp" for path in files_in(tmp_path)):
            return True
        for process in ranks:
            process.send_signal(signal.SIGCONT)
        return False

    def keep_writing():
        """Each prompt renews the first chat's pages, and adds some."""
        with contextlib.suppress(OSError):
            for seed in range(10_000):
                first.call("/generate", generate_body(CHATS[0] + random_prompt(120, seed), 1))

    with Process(command) as first, Process(command) as second:
        tokens, steps, _ = turn(first.wait_ready(), CHATS[0])
        wait_until(lambda: sum(not path.suffix for path in files_in(tmp_path)) == 2 * 6)
        ranks = first.family()
        threading.Thread(target=keep_writing, daemon=True).start()
        wait_until(is_stopped_in_mid_write, 120)
        for process in ranks:
            process.kill()

        assert bytes_in(tmp_path) <= bound * 1e9
        assert turn(second.wait_ready(), CHATS[0]) == (tokens, steps, 96)
        second.ok("/flush_cache")
        assert files_in(tmp_path) == []


def thread_states(process):
    return {path.read_text().rpartition(")")[2].split()[0] for path in Path(f"/proc/{process.pid}/task").glob("*/stat")}


def tiers_of(flags):
    args = serve_parser().parse_args(f"--model m {flags}".split())
    config = engine_config(args, "null")
    note_idle_flags(args, config)
    return config.tiers


def test_flags_are_honoured_refused_or_noted(caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tiers_of("--device cuda --enable-hierarchical-cache --hicache-size 1.5") == TierConfig(
        True, None, 15 * 10**8
    )
    assert tiers_of("--device cuda --hicache-storage-dir /kv --hicache-size 0") == TierConfig(True, "/kv", None)
    assert tiers_of("--hicache-storage-dir ~/kv --hicache-write-policy write_through").folder == f"{tmp_path}/kv"
    assert "hierarchical" not in caplog.text
    assert tiers_of("--enable-hierarchical-cache") == TierConfig()
    assert "give --hicache-storage-dir: --enable-hierarchical-cache" in caplog.text
    assert tiers_of("--hicache-size 4") == TierConfig()
    assert "there is no cache tier: --hicache-size" in caplog.text
    for flags, cause in {
        "--hicache-storage-dir /kv --disable-radix-cache": "cannot go with --disable-radix-cache",
        "--hicache-storage-dir s3://bucket/kv": "takes a folder's path",
        "--hicache-storage-dir=": "takes a folder's path",
        "--hicache-storage-backend mooncake": "it has --enable-hierarchical-cache",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            tiers_of(flags)


def test_the_trainer_refuses_them_as_it_needs_every_tokens_hidden_states(tmp_path, capsys):
    model = checkpoints.save(tmp_path / "model", checkpoints.random_model(num_hidden_layers=4))
    data = language.write_prompts(tmp_path / "prompts.jsonl", 30)
    command = f"train-draft --model {model} --data {data} --output {tmp_path}/head --hicache-storage-dir {tmp_path}"
    assert main(command.split()) == 2
    assert "--hicache-storage-dir are for serving" in capsys.readouterr().err
