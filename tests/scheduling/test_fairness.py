"""Who goes first under load."""

import random

import pytest

from pdspec.scheduling import admission
from pdspec.scheduling import sequence as sequence_module
from pdspec.scheduling.admission import PATIENCE
from pdspec.scheduling.sequence import Route
from tests.scheduling.worker import Worker


def test_a_short_request_behind_a_32k_prompt_starts_at_once_in_a_short_step():
    worker = Worker(65536)
    long = worker.add(32768)
    worker.step()
    short = worker.add(20)
    worker.step()
    assert (worker.started[short], worker.schedule.num_prompt_tokens) == (2, 20)
    worker.finish(long)
    assert worker.started[long] == 32768 // 512 + 1


def test_a_long_prompt_ends_under_an_endless_flood_of_short_ones():
    worker = Worker(65536)
    long = worker.add(8192)
    while not long.finished:
        while len(worker.scheduler.waiting) < 40:
            worker.add(20)
        worker.step()
        assert worker.steps <= 8192 // (512 // 4)
    assert len(worker.ended) > 1000


def test_prompts_of_one_length_go_in_order_and_so_share_their_prefix():
    worker = Worker(65536)
    sequences = [worker.add(100, prefix=range(1000, 5096)) for _ in range(8)]
    worker.finish(*sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [4096] * 7


def test_small_requests_pass_a_blocked_one_for_a_bounded_time():
    worker = Worker(4096)
    stream = worker.add(600, 1200)
    worker.step(3)
    blocked = worker.add(3600)
    small = [worker.add(30, 10) for _ in range(5)]
    worker.step(12)
    assert all(sequence.finished for sequence in small) and blocked not in worker.admitted
    worker.step(PATIENCE)
    late = worker.add(30, 10)
    worker.finish(stream, blocked, late)
    assert worker.ended[stream] < worker.admitted[blocked] <= worker.admitted[late]


@pytest.mark.parametrize(("patience", "starves"), [(30, False), (10**9, True)])
def test_over_random_sizes_and_pools_only_the_limit_on_passing_ends_a_large_requests_wait(
    monkeypatch, patience, starves
):
    monkeypatch.setattr(admission, "PATIENCE", patience)
    for seed in range(8):
        r = random.Random(seed)
        pool = r.choice([1024, 4096])
        worker = Worker(pool, chunk=r.choice([64, 512]), max_running=r.randint(8, 32))
        large = None
        for step in range(150):
            while len(worker.scheduler.waiting) < 4:
                worker.add(r.randint(1, 40), r.randint(20, 60), client=r.choice("ab"))
            if step == 10:
                large = worker.add(pool - r.randint(20, 60), client=r.choice("abc"))
            worker.step()
        assert (large not in worker.admitted) == starves


def test_admission_leaves_the_streams_room_to_grow():
    worker = Worker(24576)
    stream = worker.add(100, 200)
    worker.step(2)
    reservation = worker.add(24420, route=Route.INBOUND)
    worker.finish(stream)
    worker.step()
    assert (worker.admitted[reservation], worker.scheduler.preemptions) == (201, 0)


def test_a_reservation_gives_way_to_a_stream_even_if_it_is_older():
    worker = Worker(24576)
    reservation = worker.add(24000, route=Route.INBOUND)
    worker.step()
    stream = worker.add(100, 1000)
    revoked = []
    while not stream.finished:
        worker.step()
        revoked += worker.schedule.revoked
    assert revoked == [reservation]
    assert worker.ended[stream] == 1001, "the stream missed a step"


def test_reservations_are_made_while_decode_computes_a_long_prompt():
    worker = Worker(65536)
    worker.add(32768)
    worker.step()
    reservations = [worker.add(length, route=Route.INBOUND) for length in (20, 20_000)]
    worker.step()
    assert worker.schedule.admitted == reservations
    assert worker.schedule.num_prompt_tokens == 512


def test_drafts_shrink_before_anyone_is_preempted_and_recomputed_tokens_are_counted():
    def run(num_draft_tokens, new_tokens):
        worker = Worker(2048, num_draft_tokens=num_draft_tokens)
        sequences = [worker.add(40, new_tokens) for _ in range(8)]
        fewest = num_draft_tokens
        while not all(sequence.finished for sequence in sequences):
            worker.step()
            if worker.steps > 1 and not worker.schedule.num_prompt_tokens:
                fewest = min(fewest, *worker.schedule.scheduler_output.entries.num_draft_tokens)
        return worker.scheduler.preemptions, worker.scheduler.recomputed_tokens, fewest

    preemptions, recomputed, fewest = run(31, new_tokens=216)  # the responses just fill the pool
    assert preemptions == recomputed == 0 and fewest < 16
    preemptions, recomputed, _ = run(31, new_tokens=400)
    assert 0 < preemptions <= run(0, new_tokens=400)[0]
    assert 0 < recomputed <= preemptions * 440


def test_a_blocked_requests_prefix_is_matched_once(monkeypatch):
    worker = Worker(160_000, chunk=8192)
    prefix = range(1000, 101_000)
    worker.finish(worker.add(1, prefix=prefix))
    worker.add(40_000, 300)
    worker.step(6)
    blocked = worker.add(28_000, prefix=prefix)
    hashed = []
    looked_up = []
    page_key = sequence_module.page_key
    lookup = worker.pool.lookup
    monkeypatch.setattr(sequence_module, "page_key", lambda *args: hashed.append(1) or page_key(*args))
    monkeypatch.setattr(worker.pool, "lookup", lambda key: looked_up.append(1) or lookup(key))
    worker.step(100)
    assert blocked not in worker.admitted
    assert 6250 <= min(len(hashed), len(looked_up)) <= max(len(hashed), len(looked_up)) <= 6250 + 100


def test_many_choices_of_a_cached_prompt_are_admitted_a_few_at_a_time():
    worker = Worker(65536, max_running=128)
    prefix = range(1000, 9192)
    worker.finish(worker.add(1, prefix=prefix))
    choices = [worker.add(1, 50, prefix=prefix) for _ in range(128)]
    most = 0
    while not all(choice in worker.admitted for choice in choices):
        worker.step()
        most = max(most, len(worker.schedule.admitted))
    assert 2 <= most <= 8


def test_clients_take_turns():
    worker = Worker(65536, max_running=4)
    for _ in range(2000):
        worker.add(10, 5, client="flood")
    worker.step(3)
    other = worker.add(10, 5, client="other")
    worker.finish(other)
    assert len(worker.ended) <= 8


@pytest.mark.parametrize(("client", "displaces"), [("flood", False), ("new", True), ("two", False)])
def test_a_full_queue_loses_the_newest_of_its_largest_client(client, displaces):
    worker = Worker(1024)
    flood = [worker.add(10, client="flood") for _ in range(3)]
    for _ in range(2):
        worker.add(10, client="two")
    assert worker.scheduler.waiting.displaced_by(client) is (flood[-1] if displaces else None)


def test_most_steps_give_out_no_pages():
    worker = Worker(1 << 18)
    streams = [worker.add(1 + index, new_tokens=300) for index in range(32)]
    worker.step(4)
    granting = 0
    for _ in range(256):
        worker.step()
        granting += bool(worker.schedule.scheduler_output.grants)
    assert all(len(stream.tokens) > 256 for stream in streams)
    assert granting <= 5


def test_no_page_is_given_ahead_past_a_responses_end_or_from_a_tight_pool():
    roomy = Worker(1 << 18)
    roomy.add(10, new_tokens=20)
    roomy.step(15)
    assert roomy.pool.held == 2

    tight = Worker(512)
    tight.add(10, new_tokens=400)
    tight.step(15)
    assert tight.pool.held == 2


@pytest.mark.parametrize("aborted", [False, True])
def test_the_next_turn_finds_all_of_a_responses_full_pages(aborted):
    worker = Worker(4096)
    first = worker.add(40, new_tokens=1000 if aborted else 60)
    worker.step(60)
    if aborted:
        worker.scheduler.remove(first)
    second = worker.add(5, prefix=first.tokens)
    worker.finish(second)
    assert second.cached_tokens == 96
