"""How many pages a model with windows holds, and what happens when they run out."""

import pytest

from pdspec.cache.pages import table_key
from pdspec.cache.window import SlidingWindow
from pdspec.scheduling.sequence import Route, Status
from tests.scheduling.worker import CONTEXT_LENGTH, FULL, PAGE_SIZE, Worker

WINDOW = 1024
WINDOWED = (SlidingWindow(WINDOW),)
MOSTLY_WINDOWED = (FULL, *WINDOWED * 5)


def pages(tokens):
    return -(-tokens // PAGE_SIZE)


def evict(worker, sequence, page, table):
    key = next(sequence.keys(page, page + 1, PAGE_SIZE, 0))
    del worker.pool._page_by_key[table_key(key, table)]


@pytest.mark.parametrize("length", [10 * WINDOW, 40 * WINDOW])
def test_windowed_tables_hold_a_window_and_a_chunk_however_long_the_request(length):
    worker = Worker(CONTEXT_LENGTH, kinds=MOSTLY_WINDOWED)
    sequence = worker.add(length - 300, 300)
    worker.finish(sequence)
    assert worker.most_held <= pages(length) + 5 * (pages(WINDOW + 512) + 1)


@pytest.mark.parametrize("kinds", [WINDOWED, MOSTLY_WINDOWED])
@pytest.mark.parametrize("chunk", [512, 1 << 30])
def test_the_longest_request_that_the_pool_claims_to_hold_runs(kinds, chunk):
    worker = Worker(2 * WINDOW, chunk, kinds=kinds)
    longest = worker.scheduler.pool_tokens
    assert longest > 6 * WINDOW
    worker.finish(worker.add(longest - 100, 100))
    assert worker.scheduler.preemptions == 0


def test_a_pool_smaller_than_the_window_holds_the_tokens_that_it_was_sized_for():
    assert Worker(512, kinds=MOSTLY_WINDOWED).scheduler.pool_tokens == 512


def test_a_reservation_holds_only_the_pages_that_move():
    worker = Worker(CONTEXT_LENGTH, kinds=MOSTLY_WINDOWED)
    worker.add(10 * WINDOW - 1, 5, route=Route.INBOUND)
    worker.step()
    assert worker.pool.held == pages(10 * WINDOW) + 5 * (pages(WINDOW) + 1)


def test_admission_leaves_a_prompt_the_pages_that_it_is_owed():
    worker = Worker(4 * WINDOW, kinds=MOSTLY_WINDOWED)
    long = worker.add(10 * WINDOW)
    worker.step()
    other = worker.add(2 * WINDOW)
    worker.finish(long, other)
    assert worker.ended[long] == 10 * WINDOW // 512 < worker.admitted[other]


def test_prompts_that_block_each_other_give_way_youngest_first_and_a_lone_one_waits():
    worker = Worker(8 * WINDOW, kinds=MOSTLY_WINDOWED)
    older = worker.add(10 * WINDOW)
    worker.step()
    younger = worker.add(4 * WINDOW)
    worker.step(2)
    stalled, _ = worker.pool.acquire(worker.pool.available)  # as a stuck peer's reads would
    worker.step(200)
    assert (older.status, younger.status, worker.scheduler.preemptions) == (Status.RUNNING, Status.WAITING, 1)
    worker.pool.release(stalled)
    worker.finish(older, younger)


@pytest.mark.parametrize("kinds", [WINDOWED, MOSTLY_WINDOWED])
def test_a_prefix_is_usable_only_where_the_window_before_it_is_cached(kinds):
    worker = Worker(CONTEXT_LENGTH, kinds=kinds)
    prefix = range(1000, 1000 + 4 * WINDOW)
    first = worker.add(1, prefix=prefix)
    worker.finish(first)

    def cached_tokens():
        sequence = worker.add(1, prefix=prefix, route=Route.INBOUND)
        worker.step()
        worker.scheduler.remove(sequence)
        return sequence.cached_tokens

    last_table = len(kinds) - 1
    evict(worker, first, pages(3 * WINDOW) - 1, last_table)  # just before the last window
    assert cached_tokens() == 4 * WINDOW
    evict(worker, first, pages(3 * WINDOW), last_table)
    assert cached_tokens() == 3 * WINDOW - PAGE_SIZE


@pytest.mark.parametrize("length", [4 * WINDOW - 1, 4 * WINDOW, 4 * WINDOW + 1])
def test_a_second_choice_finds_the_pages_that_a_kv_transfer_brought(length):
    worker = Worker(CONTEXT_LENGTH, kinds=MOSTLY_WINDOWED)
    prompt = range(1000, 1000 + length)
    first = worker.add(0, 50, prefix=prompt, route=Route.INBOUND)
    worker.step()
    first.tokens.append(1)
    worker.scheduler.receive(first)
    second = worker.add(0, 50, prefix=prompt)
    worker.finish(first, second)
    assert length - PAGE_SIZE <= second.cached_tokens < length
