"""When the tower runs, what waits for it, and what is kept of its work."""

import dataclasses
import threading

import pytest
import torch

from pdspec.core import messages as m
from pdspec.core.config import ImageConfig
from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.images import Image, ImageFile
from pdspec.core.request import Request, Sampling
from pdspec.kernels.native import NativeKernels
from pdspec.scheduling import images as image_cache
from tests.conformance.cases import PAGE_SIZE
from tests.support.client import random_prompt, wait_until
from tests.support.offline import joined, start, steps_of
from tests.support.pictures import noise, saved
from tests.support.vision import Prompts

OPENING = random_prompt(9)
GREEDY = Sampling(6)


@pytest.fixture(scope="module", params=["qwen3-vl", "qwen3.5-vl"])
def written(request, case):
    return case(request.param)


def engine_of(written, tree=False, **options):
    return start(written.config(tree, **options), NativeKernels(1))


def about(written, *pictures, question=1, sampling=GREEDY):
    parts = [part for picture in pictures for part in (picture, [5])]
    return Prompts(written.target).request([OPENING, *parts, random_prompt(6, question)], sampling)


class Driver:
    """Takes an engine's turns by hand, and holds its tower back until it is told to go on."""

    def __init__(self, written, **options):
        self.engine, loaded = engine_of(written, **options)
        self.tower_may_run = threading.Event()
        self.began = []  # the event that cancels each encoding
        self.tokens = {}
        self.finished = set()
        self._requests = {}
        encode = loaded.sizes.tower.encode

        def held_back(pixels, cancelled):
            self.began.append(cancelled)
            assert self.tower_may_run.wait(30)
            return encode(pixels, cancelled)

        loaded.sizes.tower.encode = held_back
        self.engine.on_events = self._take

    def submit(self, id, request):
        self._requests[id] = request
        self.engine.submit(m.Generate(id, request))

    def run_until(self, condition):
        def turns():
            while self.engine.turn() and not condition():
                pass
            return condition()

        wait_until(turns)

    def _take(self, events):
        for event in events:
            if isinstance(event, m.ImageWanted):
                self.engine.submit(event.answer(self._requests[event.id]))
                continue
            self.tokens[event.id] = self.tokens.get(event.id, ()) + event.tokens
            if event.finished:
                self.finished.add(event.id)


@pytest.mark.parametrize("tree", [False, True])
def test_two_pictures_of_one_size_share_no_page(written, tree):
    first, second = (about(written, noise(20, 16, seed)) for seed in range(2))
    assert first.tokens == second.tokens
    alone = steps_of(engine_of(written, tree)[0], [second])
    engine, _ = engine_of(written, tree)
    assert joined(steps_of(engine, [first])) != joined(alone)
    assert steps_of(engine, [second]) == alone
    assert engine.stats.cached_tokens <= len(OPENING)
    steps_of(engine, [second])
    assert engine.stats.cached_tokens > second.images[0].end


def test_a_head_keeps_apart_the_page_just_before_two_pictures(case):
    """Its last slot is made from the token after the page, which here is each picture's first."""
    written = case("qwen3.5-vl")
    make = Prompts(written.target).request
    requests = [make([random_prompt(2 * PAGE_SIZE), noise(8, 8, seed), [1]], GREEDY) for seed in range(2)]
    engine, _ = engine_of(written, tree=True)
    keys = []
    engine.on_finished = lambda sequence: keys.append(list(engine._scheduler.kv.keys(sequence, 0, 2)))
    steps_of(engine, requests)
    assert [first == second for first, second in zip(*keys, strict=True)] == [True, False]


def test_an_image_is_encoded_once_over_chunks_questions_places_and_requests_at_once(written):
    picture = noise(32, 24)
    engine, _ = engine_of(written, tree=True, chunk_size=5)
    steps_of(engine, [about(written, picture, question=question) for question in range(7)])
    steps_of(engine, [Prompts(written.target).request([[1, 2], picture, [3], picture, [4]], GREEDY)])
    assert engine.stats.encoded_images == 1
    engine.submit(m.Flush("flush"))
    steps_of(engine, [about(written, picture)])
    assert engine.stats.encoded_images == 2


def test_cached_pages_need_no_features_and_lost_features_are_made_again(written, monkeypatch):
    monkeypatch.setattr(image_cache, "CACHE_BYTES", 1)
    first, second = noise(20, 16), noise(12, 24)
    moved = Prompts(written.target).request([[1], first, [2]], GREEDY)
    requests = [about(written, first), about(written, second), about(written, first), moved]
    expected = [steps_of(engine_of(written)[0], [request]) for request in requests]
    engine, _ = engine_of(written)
    counts = []
    for request, steps in zip(requests, expected, strict=True):
        assert steps_of(engine, [request]) == steps
        counts.append(engine.stats.encoded_images)
    assert counts == [1, 2, 2, 3]


@pytest.mark.parametrize("tree", [False, True])
def test_preempted_with_its_features_gone(written, tree, monkeypatch):
    requests = [
        about(written, noise(12, 8 + 4 * seed), sampling=Sampling(60, temperature=1.0, seed=seed)) for seed in range(5)
    ]
    expected = joined(steps_of(engine_of(written)[0], requests))
    monkeypatch.setattr(image_cache, "CACHE_BYTES", 1)
    engine, _ = engine_of(written, tree, pool_tokens=110, chunk_size=7, prefix_cache=False)
    assert joined(steps_of(engine, requests)) == expected
    assert engine.stats.preemptions > 0
    assert engine.stats.encoded_images > len(requests)


def test_streams_and_new_prompts_go_on_while_the_tower_is_busy(written):
    text = Request((1, 2, 3), 3, Sampling(40))
    with_images = [about(written, noise(16, 16, seed)) for seed in range(12)]
    expected = joined(steps_of(engine_of(written)[0], [text, *with_images]))

    driver = Driver(written, pool_tokens=8192)  # more wait than its eight places could hold
    driver.submit("stream", text)
    for index, request in enumerate(with_images):
        driver.submit(str(index), request)
    driver.run_until(lambda: driver.began)
    driver.submit("late", text)
    driver.run_until(lambda: {"stream", "late"} <= driver.finished)
    assert driver.tokens == {"stream": expected[0], "late": expected[0]}
    driver.tower_may_run.set()
    driver.run_until(lambda: len(driver.finished) == 14)
    assert [driver.tokens[str(index)] for index in range(12)] == expected[1:]


def test_an_abort_stops_the_tower_and_another_request_for_that_image_is_still_served(written):
    request = about(written, noise(16, 16))
    driver = Driver(written)
    driver.submit("first", request)
    driver.run_until(lambda: driver.began)
    driver.engine.submit(m.Abort("first"))
    driver.submit("second", request)
    driver.run_until(driver.began[0].is_set)
    driver.tower_may_run.set()
    driver.run_until(lambda: driver.finished)
    assert driver.tokens == {"second": joined(steps_of(engine_of(written)[0], [request]))[0]}
    assert (len(driver.began), driver.engine.stats.encoded_images, driver.engine.stats.held_pages) == (2, 1, 0)


def test_a_tower_that_fails_costs_only_that_request(written, monkeypatch):
    engine, loaded = engine_of(written)
    request = about(written, noise(16, 16))

    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(loaded.sizes.tower, "run", out_of_memory)
        with pytest.raises(GenerationError, match="could not be encoded: no room"):
            steps_of(engine, [request])
    assert steps_of(engine, [request]) == steps_of(engine_of(written)[0], [request])


@pytest.mark.parametrize(
    "images",
    [[Image("", 2, 9, 1)], [Image("", 2, 6, 2), Image("", 4, 8, 2)], [Image("", 2, 7, 2)], [Image("", 2, 6, 0)]],
)
def test_a_worker_refuses_images_that_its_kernels_could_not_place(case, images):
    with pytest.raises(RequestError, match="images: must"):
        steps_of(engine_of(case("qwen3-vl"))[0], [Request((1,) * 8, 8, GREEDY, images=tuple(images))])


@pytest.mark.parametrize(
    ("name", "processing"),
    [("qwen2.5-vl", '{"max_pixels": 20000}'), ("qwen3-vl", '{"max_pixels": 20000}'), ("idefics3", "")],
)
def test_features_are_transformers_and_have_the_same_bits_on_any_number_of_threads(case, name, processing):
    """Qwen's picture is large enough to be shared out by rows and by heads."""
    written = case(name)
    found = []
    for threads in (1, 3):
        config = dataclasses.replace(written.config(), threads=threads, images=ImageConfig(processing=processing))
        tower = start(config, NativeKernels(1))[1].sizes.tower
        pixels = tower.preprocess(ImageFile(saved(noise(92, 60))))
        found.append(tower.encode(pixels, threading.Event()))
    assert torch.equal(*found)

    if name == "idefics3":
        expected = written.oracle.model.get_image_features(pixels.values[None])
    else:
        assert len(pixels.values) == 46 * 30
        expected = written.oracle.model.get_image_features(pixels.values, torch.tensor([[1, 30, 46]]))
    torch.testing.assert_close(found[0][:, : tower.hidden_size], expected.pooler_output[0], atol=1e-4, rtol=0)
