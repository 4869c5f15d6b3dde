"""A hybrid model's recurrent state: over long responses, under trees and grammars, and when it is not finite."""

import dataclasses

import pytest
import torch

from checks import published
from pdspec.core import messages as m
from pdspec.device.batch import Accepted
from pdspec.engine.masks import Masker
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.sizes import Sizes
from pdspec.scheduling.table import RequestTable
from tests.conformance import cases
from tests.support import hybrids
from tests.support.checkpoints import random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, make_config, split
from tests.support.hybrids import from_http, request_of, responses
from tests.support.offline import start, with_device


@pytest.fixture
def write(tmp_path_factory):
    return lambda name="qwen3-next": hybrids.write(name, tmp_path_factory.getbasetemp())


def engine_of(config):
    return start(config, NativeKernels(1))[0]


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5"])
def test_2000_tokens_are_transformers_and_the_same_bits_in_every_topology(write, name):
    written = write(name)
    requests = [request_of(37, 2000, temperature=0.0), request_of(50, 2000)]
    expected = responses(engine_of(written.config(pool_tokens=8192, prefix_cache=False)), requests)
    for request, response in zip(requests, expected, strict=True):
        tokens, logprobs = map(torch.tensor, zip(*response, strict=True))
        logits = written.oracle(torch.tensor([[*request.tokens, *tokens[:-1]]])).logits[0, -2000:]
        assert (logits.log_softmax(1)[range(2000), tokens] - logprobs).abs().max() < 2e-5 * logits.abs().max()
        assert request.sampling.temperature or torch.equal(logits.argmax(1), tokens)

    cramped = engine_of(with_device(written.config(tree=True, pool_tokens=2400, chunk_size=100), overlap=True))
    assert responses(cramped, requests) == expected
    assert cramped.stats.preemptions > 0
    assert cramped.stats.decode_tokens > 1.3 * cramped.stats.decode_steps

    flags = f"{fixed_tree(written.draft)} {written.flags} --speculative-algorithm MTP,NGRAM"
    with split(written.target, flags) as cluster:
        bodies = [
            generate_body(list(each.tokens), 2000, temperature=each.sampling.temperature, sampling_seed=0)
            for each in requests
        ]
        actual = cluster.all_at_once([body | {"return_logprob": True} for body in bodies])
        assert list(map(from_http, actual)) == expected
        assert cluster.total("handoff_bytes") > 0 == cluster.total("handoff_failures")


def dense_draft(case, folder):
    return save(folder, random_model(), torch.float32)


@pytest.mark.parametrize(
    "write_draft", [dense_draft, cases.eagle3, cases.CASES["dspark"].write_draft], ids=["dense", "EAGLE3", "DSpark"]
)
def test_other_drafts_are_accepted_and_change_no_bit(tmp_path, write_draft):
    written = cases.write_case(dataclasses.replace(cases.CASES["qwen3.5"], write_draft=write_draft), tmp_path)
    requests = [request_of(37, 60, temperature=0.0), request_of(50, 60)]
    expected = responses(engine_of(written.config()), requests)
    engine = engine_of(written.config(tree=True))
    for _ in ("cold", "cached"):
        assert responses(engine, requests) == expected
    assert engine.stats.cached_tokens > 0
    assert engine.stats.decode_tokens > 1.3 * engine.stats.decode_steps


@pytest.mark.parametrize(
    "leak",
    [
        None,
        lambda accepted, nodes: Accepted(torch.arange(nodes).expand_as(accepted.path), accepted.depth),
        lambda accepted, nodes: accepted._replace(depth=accepted.depth.clamp(min=1)),
    ],
    ids=["none", "a rejected sibling in place of the accepted node", "a node after a path of none"],
)
def test_a_rejected_node_in_the_state_changes_the_response(write, monkeypatch, leak):
    requests = [request_of(20, 60, temperature, seed=1) for temperature in (0.0, 3.0, 100.0)]
    expected = responses(engine_of(write().config()), requests)
    commit = NativeKernels.commit_states

    def leaking(kernels, cache, weights, batch, accepted, roots):
        nodes = accepted.path.shape[1]
        commit(kernels, cache, weights, batch, leak(accepted, nodes) if nodes > 1 else accepted, roots)

    if leak:
        monkeypatch.setattr(NativeKernels, "commit_states", leaking)
    assert (responses(engine_of(write().config(tree=True)), requests) == expected) == (leak is None)


@pytest.mark.parametrize("value_heads", [16, 32, 48, 64])
def test_a_tree_of_16_takes_at_most_half_as_much_again_at_the_real_head_sizes(tmp_path, value_heads):
    """A request's pages are all that it has: the state, and the inputs of its tree."""
    text = published.QWEN35_SMALL["text_config"] | {"linear_num_value_heads": value_heads}
    source = published.write_config(tmp_path, published.QWEN35_SMALL | {"text_config": text})

    def state_bytes(flags):
        sizes = Sizes.read(make_config(source.path, f"--load-format dummy {flags}"), ReferenceKernels("meta"))
        assert sizes.nodes == (1 if flags == PLAIN else 16)
        return sizes.tables.state_pages * sizes.page_bytes

    itself = 18 * (value_heads * 128 * 128 + 3 * (32 + value_heads) * 128) * 4
    assert itself <= state_bytes(PLAIN) <= 1.05 * itself
    assert state_bytes("--speculative-algorithm NGRAM --speculative-num-draft-tokens 16") <= 1.5 * itself


@pytest.mark.parametrize("drafter", [PLAIN, "--speculative-algorithm MTP --no-speculative-adaptive"])
def test_a_request_that_a_late_grammar_withdraws_keeps_its_state(write, monkeypatch, drafter):
    """Every other mask is late, the first one included, which is for the prompt's last chunk."""
    body = generate_body(random_prompt(45), 70, regex="([a-f]{3}, ){12}end", ignore_eos=False, temperature=1)
    body["sampling_params"]["sampling_seed"] = 1
    body["return_logprob"] = True
    with colocated(write().target, PLAIN) as server:
        expected = from_http(server.ok("/generate", body))

    calls = []
    withdrawn = []
    masks = Masker.masks
    shorten = RequestTable.shorten

    def sometimes_late(masker, wanted, patience):
        calls.append(wanted)
        return {} if len(calls) % 2 else masks(masker, wanted, 60)

    def resume_at_once(table, scheduler_output, entry, nodes):
        withdrawn.append(not nodes)
        table.paused[:] = False
        shorten(table, scheduler_output, entry, nodes)

    monkeypatch.setattr(Masker, "masks", sometimes_late)
    monkeypatch.setattr(RequestTable, "shorten", resume_at_once)
    with colocated(write().target, drafter) as server:
        for _ in ("cold", "cached"):
            assert from_http(server.ok("/generate", body)) == expected
    assert sum(withdrawn) > 20


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5-awq"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("turns", [1, 9], ids=["in its prompt", "in its response"])
def test_a_state_that_is_not_finite_fails_only_its_request_and_is_never_cached(write, name, value, turns):
    config = write(name).config(tree=True, chunk_size=24)
    victim = dataclasses.replace(request_of(81, 90), generation_prompt_len=30)  # its snapshot is not in its last chunk
    other = request_of(9, 70)
    expected = responses(engine_of(config), [victim, other])
    engine, loaded = start(config, NativeKernels(1))
    events = []
    engine.on_events = events.extend
    engine.submit(m.Generate("victim", victim))
    engine.submit(m.Generate("other", other))
    for _ in range(turns):
        engine.turn()
    loaded.pool.view(torch.float32)[engine._sequences["victim"].state.pages[0], 3] = value
    while engine.turn():
        pass

    (failed,) = [event for event in events if isinstance(event, m.Failed)]
    assert failed.id == "victim" and "not finite" in failed.problem
    steps = [event for event in events if isinstance(event, m.Tokens) and event.id == "other"]
    assert [each.logprob for step in steps for each in step.token_logprobs] == [logprob for _, logprob in expected[1]]
    cache = loaded.step.caches._cache
    assert engine._pool._snapshots
    for pages in engine._pool._snapshots.values():
        records = cache.data[list(pages)].transpose(0, 1).flatten(1)
        assert records[:, : cache.layout.inputs_start].isfinite().all()
    for _ in range(2):  # the second time, it resumes from a snapshot, and so reads cached KV
        assert responses(engine, [victim]) == expected[:1]
