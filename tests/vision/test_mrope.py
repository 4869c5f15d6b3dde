"""M-RoPE in the target and the drafts. Wrong positions in a draft leave the text right, so its logits are compared."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from pdspec.core.config import NgramConfig, SpeculationConfig, TreeShape
from pdspec.core.images import MAX_IMAGES, Image
from pdspec.core.request import Sampling
from pdspec.device.batch import ForwardBatch
from pdspec.device.mrope import Positions
from pdspec.kernels.native import NativeKernels
from pdspec.runner import assembly
from pdspec.spec.ngram import NgramDrafter
from tests.conformance import cases
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import colocated, fixed_tree, split
from tests.support.naive_eagle import NaiveHead
from tests.support.offline import joined, start, steps_of
from tests.support.pictures import encoded, noise
from tests.support.vision import PLACEHOLDER, Prompts, language_model

DEPTH = 3
PARTS = [random_prompt(3), noise(28, 8), random_prompt(2), noise(8, 20), random_prompt(4)]


def positions_of(oracle, tokens, grids):
    """transformers', [3, tokens]. `grids` has each image's rows and columns."""
    input_ids = torch.tensor([tokens])
    in_patches = torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns in grids]).view(-1, 3)
    return oracle.model.get_rope_index(input_ids, (input_ids == PLACEHOLDER).long(), image_grid_thw=in_patches)[0][:, 0]


SIDES = st.integers(1, 9)


@given(layout=st.lists(st.tuples(st.integers(1, 5), SIDES, SIDES), max_size=5))
@settings(max_examples=60)
def test_positions_are_transformers(case, layout):
    positions = Positions(3, torch.device("cpu"))
    positions.add_request(1, [Image("", 2 * index, 2 * index + 2, 1) for index in range(MAX_IMAGES)])  # it then ends
    tokens = []
    images = []
    for text, rows, columns in layout:
        tokens += [0] * text
        images.append(Image("", len(tokens), len(tokens) + rows * columns, columns))
        tokens += [PLACEHOLDER] * (rows * columns)
    tokens += [0] * 7
    positions.add_request(1, images)
    places = torch.arange(len(tokens))
    expected = positions_of(case("qwen3-vl").oracle, tokens, [each[1:] for each in layout])
    assert positions.of(torch.ones_like(places), places).T.tolist() == expected.tolist()
    assert positions.of(torch.zeros_like(places), places).T.tolist() == [places.tolist()] * 3


class Seen:
    """What transformers' target makes of a prompt with images, and of the tokens that follow it."""

    def __init__(self, written, request):
        self.oracle = written.oracle
        self.inputs = Prompts(written.target).inputs(request)
        self.grids = (self.inputs["image_grid_thw"][:, 1:] // 2).tolist()

    def positions(self, tokens):
        return positions_of(self.oracle, tokens, self.grids)

    def states(self, tokens):
        """The residual that enters each layer and the final norm, and then the last hidden state."""
        model = language_model(self.oracle)
        found = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0]))
            for module in (*model.layers, model.norm)
        ]
        input_ids = torch.tensor([tokens])
        inputs = {
            "input_ids": input_ids,
            "mm_token_type_ids": (input_ids == PLACEHOLDER).long(),
            "attention_mask": None,
        }
        last = self.oracle.model(**self.inputs | inputs).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return [*found, last]


def mtp_logits(written, seen, prefix, drafted):
    """Slot i has the position of token i, and the embedding or the features of token i + 1."""
    mtp = copy.copy(written.mtp_oracle.mtp)
    mtp._modules = mtp._modules | {"rotary_emb": language_model(written.oracle).rotary_emb}
    *_, states = seen.states(prefix[:-1])
    for depth in range(1 + len(drafted)):
        tokens = prefix + drafted[:depth]
        embeddings = seen.states(tokens)[0][None, 1:]
        positions = seen.positions(tokens)[:, None, :-1]
        hidden = mtp.forward_layer(0, states[None], positions, None, inputs_embeds=embeddings)[0]
        states = torch.cat([states, hidden[-1:]])
    return written.oracle.lm_head(hidden[-1])


def eagle3_logits(written, seen, prefix, drafted):
    """Its eight pairs turn with time, height and width in runs of two, three and three."""
    target = written.case.oracle()
    head = NaiveHead(target, load_file(Path(written.draft, "model.safetensors")), cases.HEAD_LAYER, (0, 2, 4))
    head.positions = seen.positions(prefix + drafted)[[0, 0, 1, 1, 1, 2, 2, 2]].T
    states = seen.states(prefix[:-1])
    return head.logits(prefix, drafted, [states[layer] for layer in head.entering])


def standalone_logits(written, seen, prefix, drafted):
    """A model of text has one axis, which is time."""
    tokens = torch.tensor([prefix + drafted])
    positions = seen.positions(prefix + drafted)[:1]
    draft = written.case.oracle(noise=0.08)
    return draft(tokens, attention_mask=torch.ones_like(tokens), position_ids=positions).logits[0, -1]


ORACLES = {"qwen3.5-vl": mtp_logits, "qwen2.5-vl": eagle3_logits, "qwen3-vl": standalone_logits}


def largest_draft_error(written, oracle):
    """Over every depth of the chains after a chunked prompt and a few steps, as a share of the largest logit."""
    config = written.config(tree=True, chunk_size=6)
    draft = dataclasses.replace(config.speculation.draft, tree=TreeShape(DEPTH, 1, DEPTH + 1))
    kernels = NativeKernels(1)
    ranked = []
    topk = kernels.topk

    def spy(logits, *rest):
        tokens, logprobs = topk(logits, *rest)
        ranked.append((logits[0].clone(), int(tokens[0, 0])))
        return tokens, logprobs

    kernels.topk = spy
    engine, _ = start(dataclasses.replace(config, speculation=SpeculationConfig(draft, adaptive=False)), kernels)
    sampling = Sampling(12, temperature=100.0, seed=1, bias_tokens=(PLACEHOLDER,), bias_values=(-1e9,))
    request = Prompts(written.target).request(PARTS, sampling)
    (steps,) = steps_of(engine, [request])

    seen = Seen(written, request)
    prefix = list(request.tokens)
    errors = []
    for index, tokens in enumerate(steps[:3]):
        prefix += tokens
        drafted = []
        for logits, token in ranked[index * DEPTH : (index + 1) * DEPTH]:
            expected = oracle(written, seen, prefix, drafted)[:PLACEHOLDER]
            errors.append((logits[:PLACEHOLDER] - expected).abs().max() / expected.abs().max())
            drafted.append(token)
    assert len(errors) == 3 * DEPTH
    return max(errors)


def give_drafts_plain_positions(monkeypatch):
    mrope = assembly._mrope
    calls = []

    def for_the_target_alone(*arguments):  # a runner is put together with its draft first
        calls.append(arguments)
        return None if len(calls) % 2 else mrope(*arguments)

    monkeypatch.setattr(assembly, "_mrope", for_the_target_alone)


@pytest.mark.parametrize("name", ORACLES)
def test_a_drafts_logits_are_right_and_would_not_be_with_plain_positions(case, name, monkeypatch):
    assert largest_draft_error(case(name), ORACLES[name]) < 1e-4
    give_drafts_plain_positions(monkeypatch)
    assert largest_draft_error(case(name), ORACLES[name]) > 1e-2


def test_a_block_drafter_gets_the_time_axis_for_its_context_and_its_blocks(case):
    written = case("qwen3-vl-moe")
    kernels = NativeKernels(1)
    kernels.record = lambda forward: forward
    rope_and_store = kernels.rope_and_store
    batches: list[ForwardBatch] = []
    kernels.rope_and_store = lambda qkv, batch, *rest: batches.append(batch) or rope_and_store(qkv, batch, *rest)
    engine, loaded = start(written.config(tree=True), kernels)
    request = Prompts(written.target).request(PARTS, Sampling(5))
    steps_of(engine, [request])

    context, _, block = [batch.positions.tolist() for batch in batches if batch.rope_table is None][:3]
    rows = loaded.draft.network.config.block_size
    time = Seen(written, request).positions([*request.tokens, *[0] * rows])[0].tolist()
    assert context + block == time != list(range(len(time)))


@pytest.mark.parametrize("name", ["qwen3.5-vl", "qwen2.5-vl"])
def test_a_draft_accepts_equally_split_and_colocated_and_not_so_with_plain_positions(case, name, monkeypatch):
    written = case(name)
    flags = f"{fixed_tree(written.draft)} {written.draft_flags} {written.flags} --page-size 4 --chunked-prefill-size 9"
    prompt = [1, 2, PLACEHOLDER, 3, PLACEHOLDER, 4]
    images = {"image_data": [encoded(noise(28, 20)), encoded(noise(8, 20))], "return_step_lengths": True}
    bodies = [generate_body(prompt, 60, temperature=3.0, sampling_seed=seed) | images for seed in range(4)]

    def run(server):
        with server:
            responses = server.all_at_once(bodies)
        return [each["output_ids"] for each in responses], [each["meta_info"]["step_lengths"] for each in responses]

    tokens, steps = run(colocated(written.target, flags))
    assert max(map(max, steps)) > 2
    assert run(split(written.target, flags)) == (tokens, steps)
    give_drafts_plain_positions(monkeypatch)
    same_tokens, other_steps = run(split(written.target, flags))
    assert same_tokens == tokens
    assert other_steps != steps


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "qwen3-vl-moe", "qwen3.5-vl", "reduced"])
def test_no_draft_model_proposes_the_placeholder_though_the_target_samples_it(case, name, tmp_path):
    """So hot that the noise, which both share, would have a draft propose each of the target's tokens."""
    written = case("qwen3.5-vl" if name == "reduced" else name)
    config = written.config(tree=True)
    if name == "reduced":
        token_map = tmp_path / "map.json"
        token_map.write_text(json.dumps(list(range(20, 1 + PLACEHOLDER))))
        draft = dataclasses.replace(config.speculation.draft, token_map=str(token_map))
        config = dataclasses.replace(config, speculation=SpeculationConfig(draft, adaptive=False))
    engine, _ = start(config, NativeKernels(1))
    requests = [
        dataclasses.replace(cases.REQUESTS[0], sampling=Sampling(120, temperature=1e4, seed=seed)) for seed in range(16)
    ]
    steps = steps_of(engine, requests)
    assert sum(tokens.count(PLACEHOLDER) for tokens in joined(steps)) >= 4
    accepted = [token for each in steps for tokens in each[:-1] for token in tokens[:-1]]
    assert len(accepted) > 1000
    assert PLACEHOLDER not in accepted


@pytest.mark.parametrize("placeholder", [None, PLACEHOLDER])
def test_n_grams_skip_an_image_and_never_propose_the_placeholder(placeholder):
    drafter = NgramDrafter(NgramConfig(), max_requests=1, in_order=True, image_placeholder=placeholder)
    first = np.array([0])

    def proposed():
        while not drafter.catch_up():
            pass
        return list(drafter.propose(first, 1).get(0)[0])

    drafter.add_request(0, [7, 8, *[PLACEHOLDER] * 30, 9, 10, 7, 8])
    assert proposed()[0] == (9 if placeholder else PLACEHOLDER)
    drafter.extend(first, np.array([[20, PLACEHOLDER, 21, 20]]), np.array([4]))
    assert (PLACEHOLDER in proposed()) == (placeholder is None)
