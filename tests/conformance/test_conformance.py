"""Every case computes what transformers does, and no topology changes its tokens.

tests/cuda/test_conformance.py takes the same cases through the Triton kernels and the graph checks.
"""

import copy
import dataclasses
import threading
import typing

import pytest
import torch
from torch.testing import assert_close

from pdspec.core import identity
from pdspec.core.config import ModelSource
from pdspec.core.request import Sampling
from pdspec.engine import offline
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.quantized import Codes
from pdspec.kernels.reference import ReferenceKernels
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from pdspec.models.registry import families, parse_config
from pdspec.quant.registry import formats
from pdspec.runner.sizes import Sizes
from pdspec.spec.registry import drafts
from pdspec.vision.registry import towers
from tests.conformance import cases
from tests.conformance.cases import CASES, PAGE_SIZE, REQUESTS, TREE
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import fixed_tree, split
from tests.support.networks import logits_in_chunks
from tests.support.offline import joined, longest_step, start, steps_of, with_device
from tests.support.pictures import encoded
from tests.support.ranks import on_ranks, sharded_engine
from tests.support.tiers import always_read, wait_until_written, with_tiers
from tests.support.vision import Prompts

TOKENS = random_prompt(100)
FLOAT32_TOLERANCE = 2e-5  # of the largest logit
INT8_TOLERANCE = 5e-2  # where products round their activations


def assert_near(logits, expected, tolerance=FLOAT32_TOLERANCE):
    assert_close(logits, expected, atol=tolerance * expected.abs().max().item(), rtol=0)


def assert_mostly_near(logits, expected, tolerance):
    """For experts in 16 bits. Rounding changes a route at a near-tie, and with it that token's logits.

    So it is for a delta net with int8 activations. Where a head's output all but cancels, its norm magnifies the error.
    """
    errors = (logits - expected).abs().amax(1) / expected.abs().max()
    assert errors.median() <= tolerance


def engine_of(config, check=False):
    engine, loaded = start(config, NativeKernels(1), check=check)
    assert not loaded.fallbacks
    assert loaded.sizes.tables.frees_pages == any(loaded.target.config.windows)
    if not check:  # a free page may hold anything: a recurrent state's bytes are NaN here and there, as KV
        loaded.pool[1:].fill_(0xFF)
    return engine


def one_by_one(engine, requests):
    return [steps_of(engine, [request])[0] for request in requests]


@pytest.fixture(scope="module")
def expected(written):
    """Each request's tokens: alone, in one chunk, with no cache and no speculation."""
    return joined(one_by_one(engine_of(written.config(prefix_cache=False)), written.requests))


@pytest.fixture(scope="module")
def expected_steps(written):
    """The same under a tree, step by step."""
    return one_by_one(engine_of(written.config(tree=True, prefix_cache=False), check=True), written.requests)


def test_all_that_is_registered_has_a_case(tmp_path_factory):
    def ours(classes):
        return {each for each in classes if each.__module__.startswith("pdspec.")}

    covered = set()
    forms = set()
    for name in CASES:
        written = cases.write(name, tmp_path_factory.getbasetemp())
        sizes = Sizes.read(written.config(tree=True), ReferenceKernels())
        covered |= {type(sizes.model), type(sizes.placements[sizes.model].weight_format), sizes.draft.algorithm}
        covered.add(type(sizes.tower))
        checked = sizes.checked(open_weights(sizes.config.model, sizes.dtype))
        forms.update(checked.forms())
    algorithms = {algorithm for draft in ours(drafts()) for algorithm in draft.algorithms}
    assert ours(families().values()) | ours(formats().values()) | ours(towers().values()) | algorithms <= covered
    assert {form.codes for form in forms} == set(typing.get_args(Codes))
    assert all(any(getattr(form, part) for form in forms) for part in ("zeros", "row_scales", "reordered"))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, FLOAT32_TOLERANCE), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)], ids=str
)
def test_logits_match_transformers_on_the_fast_path(written, dtype, tolerance, caplog):
    oracle = copy.deepcopy(written.oracle)
    if written.case.has_quantised_weights and dtype != torch.float32:
        tolerance = INT8_TOLERANCE
    for parameter in oracle.parameters():
        parameter.copy_(parameter.to(dtype))
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    has_ties = written.case.has_experts or (written.case.is_hybrid and written.case.has_quantised_weights)
    compare = assert_mostly_near if has_ties and dtype != torch.float32 else assert_near
    native = NativeKernels(2)
    if native.name.endswith("avx512_bf16") and dtype == torch.bfloat16 and written.case.is_hybrid and not has_ties:
        # These products round their inputs, and a delta net's norm magnifies that, in transformers too.
        own_error = (oracle.to(dtype)(torch.tensor([TOKENS])).logits[0] - expected).abs().max() / expected.abs().max()
        logits = logits_in_chunks(written.load(native, dtype), TOKENS, dtype)
        assert_near(logits, expected, 2 * own_error.item())
        assert_mostly_near(logits, expected, tolerance)
        native = NativeKernels(2, "avx512_vnni")
    for kernels in (native, ReferenceKernels()):
        compare(logits_in_chunks(written.load(kernels, dtype), TOKENS, dtype), expected, tolerance)
    assert "fast path" not in caplog.text


def test_greedy_tokens_are_transformers(written, expected):
    if written.case.rounds:
        exact = dataclasses.replace(written.config(), dtype="float32", kv_cache_dtype="auto")
        expected = joined(steps_of(engine_of(exact), written.requests))
    for request, tokens in zip(written.requests, expected, strict=True):
        if request.sampling.temperature:
            continue
        if request.images:
            assert Prompts(written.target).greedy_tokens(written.oracle, request, len(tokens)) == tokens
        else:
            logits = written.oracle(torch.tensor([request.tokens + tokens[:-1]])).logits[0]
            assert tuple(logits[-len(tokens) :].argmax(1).tolist()) == tokens


@pytest.mark.parametrize("name", cases.VISION_CASES)
def test_prompts_have_transformers_logprobs_with_their_images(name, tmp_path_factory, caplog):
    """In one batch, and in chunks that end inside images."""
    written = cases.write(name, tmp_path_factory.getbasetemp())
    requests = [
        dataclasses.replace(request, echo_from=1, sampling=Sampling(1, logprobs=0)) for request in written.requests[1:]
    ]
    exact = dataclasses.replace(written.config(chunk_size=13), dtype="float32")
    for event in offline.generate(engine_of(exact), ((str(i), request) for i, request in enumerate(requests))):
        request = requests[int(event.id)]
        logits = written.oracle(**Prompts(written.target).inputs(request)).logits[0, :-1]
        expected = logits.log_softmax(1).gather(1, torch.tensor(request.tokens[1:])[:, None])[:, 0]
        actual = torch.tensor([each.logprob for each in event.echoed])
        assert_close(actual, expected, atol=FLOAT32_TOLERANCE * logits.abs().max().item(), rtol=0)
    assert "fast path" not in caplog.text


def test_under_a_tree(expected, expected_steps):
    assert joined(expected_steps) == expected
    assert longest_step(expected_steps) == 1 + TREE.steps


def test_batched_chunked_cached_and_read_back(written, expected, expected_steps, tmp_path, monkeypatch):
    assert joined(steps_of(engine_of(written.config(chunk_size=7)), written.requests)) == expected
    config = with_tiers(written.config(tree=True, chunk_size=7), tmp_path)
    always_read(monkeypatch)
    engine = engine_of(config)
    assert steps_of(engine, written.requests) == expected_steps
    cached = engine.stats.cached_tokens
    assert steps_of(engine, written.requests) == expected_steps
    full_pages = sum((request.prompt_len - 1) // PAGE_SIZE for request in written.requests)
    assert engine.stats.cached_tokens - cached == full_pages * PAGE_SIZE

    wait_until_written(engine)
    restarted = engine_of(config)
    assert steps_of(restarted, written.requests) == expected_steps
    assert restarted.stats.cached_tokens == full_pages * PAGE_SIZE


@pytest.mark.parametrize("tree", [False, True])
def test_preempted(written, tree):
    """Short prompts and long responses, which outgrow the room that admission leaves."""
    requests = [
        dataclasses.replace(
            request,
            tokens=request.tokens[-3:],
            prompt_len=len(request.tokens[-3:]),
            sampling=dataclasses.replace(request.sampling, max_new_tokens=70),
        )
        for request in REQUESTS
    ]
    expected = joined(steps_of(engine_of(written.config()), requests))
    cramped = engine_of(written.config(tree, pool_tokens=80, chunk_size=13))
    assert joined(steps_of(cramped, requests)) == expected
    assert cramped.stats.preemptions > 0


def test_split_and_failed_over(written, expected, expected_steps):
    bodies = [
        generate_body(list(request.tokens), len(tokens), temperature=request.sampling.temperature, sampling_seed=seed)
        | {"image_data": [encoded(image.file.data) for image in request.images]}
        for seed, (request, tokens) in enumerate(zip(written.requests, expected, strict=True))
    ]
    flags = f"{fixed_tree(written.draft, *dataclasses.astuple(TREE))} --page-size {PAGE_SIZE} --chunked-prefill-size 11"
    flags += f" {written.draft_flags} {written.flags} --max-total-tokens 1024"
    with split(written.target, flags, counts=(1, 2)) as cluster:
        for _ in ("cold", "cached"):
            responses = cluster.all_at_once(bodies)
            assert [tuple(response["output_ids"]) for response in responses] == expected
            verify_steps = [response["meta_info"]["spec_verify_ct"] for response in responses]
            assert verify_steps == [len(steps) - 1 for steps in expected_steps]
        assert cluster.total("handoff_bytes") > 0 == cluster.total("handoff_failures")
        assert tuple(ids_after_losing_decode(cluster, bodies[4])) == expected[4]


def ids_after_losing_decode(cluster, body):
    """The decode worker that has the request dies in its third step."""
    steps = []
    killed = threading.Event()

    def watch(index, runner):
        begin = runner.begin

        def begin_or_die(scheduler_output):
            steps.append(index)
            if len(steps) == 4:
                cluster.kill(index)
                killed.set()
            return begin(scheduler_output)

        runner.begin = begin_or_die

    for index in (1, 2):
        watch(index, cluster.engines[index]._runner)
    ids = cluster.ok("/generate", body)["output_ids"]
    assert killed.is_set()
    assert set(steps) == {1, 2}
    return ids


def assert_near_on_ranks(written, size, ep_size):
    def logits_on(group):
        return logits_in_chunks(written.load(NativeKernels(1, group=group), ep_size=ep_size), TOKENS)

    oracle = written.oracle(torch.tensor([TOKENS])).logits[0]
    for logits in on_ranks(size, logits_on):
        assert_near(logits, oracle)


@pytest.mark.parametrize("size", [2, 3])
def test_on_several_ranks(written, expected_steps, size, monkeypatch):
    """Logits are near one rank's. Within a layout, batching and speculation change no token.

    Three ranks hold whole experts, and two share each.
    """
    ep_size = 3 if written.case.has_experts and size == 3 else 1

    def config(**options):
        return with_device(written.config(**options), ep_size=ep_size)

    assert_near_on_ranks(written, size, ep_size)
    if ep_size > 1:
        assert_near_on_ranks(written, 4, 2)
    expected_steps = expected_steps[2:5]
    if written.case.rounds:  # a last bit may then change a code, and so a token, between layouts
        with sharded_engine(config(tree=True), size, monkeypatch) as engine:
            expected_steps = [steps_of(engine, [request])[0] for request in written.requests[2:5]]
        with sharded_engine(config(), size, monkeypatch) as engine:
            assert joined(steps_of(engine, written.requests[2:5])) == joined(expected_steps)
    with sharded_engine(config(tree=True, chunk_size=23), size, monkeypatch) as engine:
        assert steps_of(engine, written.requests[2:5]) == expected_steps


def test_every_field_of_the_config_is_in_its_identity(written):
    def check(record):
        assert {field.name for field in dataclasses.fields(record)} == set(record.IDENTITY)
        for name in record.IDENTITY:
            if dataclasses.is_dataclass(value := getattr(record, name)):
                check(value)

    config = parse_config(hub.read_config(ModelSource(written.target)))
    check(config)
    assert identity.identify(config) != identity.identify(dataclasses.replace(config, eps=0.5))
