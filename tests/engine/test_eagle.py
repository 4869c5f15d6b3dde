"""A trained head across the split. Faults here leave the text right, so these count steps."""

import contextlib
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdspec.kernels.native.indexing import NativeIndexing
from pdspec.spec.drafters.eagle import drafter
from pdspec.spec.head_drafter import HeadDrafter
from tests.support import language
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, split
from tests.support.heads import LAYER, random_tensors, save_head
from tests.support.processes import TRANSPORTS, Process

PROMPTS = language.prompts(12, seed=1, longest=34)
TOKENS = 21


@pytest.fixture(scope="module")
def tree(learned_head):
    return fixed_tree(learned_head, 3, 2, 6)


def steps(cluster):
    return [cluster.steps(prompt, TOKENS) for prompt in PROMPTS]


def accepts_well(counts):
    """Three draft steps allow 4 tokens a step."""
    return (TOKENS - 1) * len(counts) / sum(counts) > 3.75


@pytest.fixture(scope="module")
def expected(learned, tree):
    with colocated(learned, f"{tree} --disable-radix-cache") as cluster:
        return steps(cluster)


def test_a_trained_head_is_accepted(expected):
    assert accepts_well(expected)


@pytest.mark.parametrize("fault", ["shifted token", "wrong layer", "stale hidden state"])
def test_each_silent_fault_fails_that_test(learned, tree, monkeypatch, fault):
    extend = HeadDrafter.extend
    lay_out = NativeIndexing.lay_out_draft_extend
    parse_head = drafter.parse_head

    def with_earlier_token(self, *arguments):
        layout = lay_out(self, *arguments)
        batch = layout.forward_batch
        batch.tokens.copy_(self._states.tokens[batch.req_indices, batch.positions])
        return layout

    def with_earlier_hidden_state(self, verified, num_tokens):
        return extend(self, verified._replace(outputs=tuple(x.roll(1, 0) for x in verified.outputs)), num_tokens)

    def with_layers_one_lower(*arguments):
        head = parse_head(*arguments)
        return dataclasses.replace(head, aux_layers=tuple(aux_layer - 1 for aux_layer in head.aux_layers))

    if fault == "wrong layer":
        monkeypatch.setattr(drafter, "parse_head", with_layers_one_lower)
    elif fault == "stale hidden state":
        monkeypatch.setattr(HeadDrafter, "extend", with_earlier_hidden_state)
    with colocated(learned, tree) as cluster:
        if fault == "shifted token":  # only now, or the launch check would find it
            monkeypatch.setattr(NativeIndexing, "lay_out_draft_extend", with_earlier_token)
        counts = steps(cluster)
    assert not accepts_well(counts)


@pytest.mark.parametrize("chunk", [512, 5])
@pytest.mark.parametrize("topology", ["colocated", *TRANSPORTS])
def test_steps_are_equal_split_and_colocated_cold_and_warm_chunked_and_not(learned, tree, expected, topology, chunk):
    flags = f"{tree} --chunked-prefill-size {chunk} --page-size 4"
    other_shape = "--speculative-num-steps 1 --speculative-eagle-topk 1"
    with (
        colocated(learned, flags)
        if topology == "colocated"
        else split(learned, flags, other_shape, transport=topology) as cluster
    ):
        assert steps(cluster) == expected
        responses = cluster.all_at_once([generate_body(prompt, TOKENS) for prompt in PROMPTS])
        assert [response["meta_info"]["spec_verify_ct"] for response in responses] == expected
        assert [response["meta_info"]["cached_tokens"] for response in responses] == [
            (len(p) - 1) // 4 * 4 for p in PROMPTS
        ]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_zeroing_the_hidden_state_in_transit_fails_that_test(learned, tree, expected, transport):
    def lose_hidden_state(read, pool, local):
        read()
        pool[list(local), -64 * 4 :] = 0

    with split(learned, tree, transport=transport) as cluster:
        cluster.intercept_reads(lose_hidden_state)
        assert sum(steps(cluster)) >= sum(expected) + len(PROMPTS) // 2


def test_a_page_is_not_shared_when_the_token_after_it_differs(learned, tree):
    with split(learned, f"{tree} --page-size 4") as cluster:
        cluster.generate("abcdefghi", 2)
        assert [cluster.generate(p, 2)["meta_info"]["cached_tokens"] for p in ("abcdefghj", "abcdefghik")] == [4, 8]


@pytest.fixture(scope="module")
def other_heads(tmp_path_factory):
    """Random ones: an EAGLE-1 head stored in fp16, and an EAGLE-3 head, narrower than the target, stored in fp32."""
    narrow = LAYER | {"hidden_size": 40, "draft_vocab_size": 128, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    first = {name: tensor.half() for name, tensor in random_tensors(LAYER, "layers.0", False).items()}
    third = random_tensors(narrow, "midlayer", True, ["embed"], 128)
    return {
        "eagle1": save_head(tmp_path_factory.mktemp("eagle1"), LAYER, first),
        "narrow": save_head(tmp_path_factory.mktemp("narrow"), narrow, third),
    }


@pytest.mark.parametrize("head", ["trained", "fused", "eagle1", "narrow"])
@pytest.mark.parametrize(
    ("dtype", "transport"), [("float16", "zmq"), pytest.param("bfloat16", "nixl", marks=TRANSPORTS[0].marks)]
)
def test_128_staggered_requests_equal_plain_decoding(learned, learned_head, other_heads, head, dtype, transport):
    bodies = [
        generate_body(prompt, 10 + i % 30, temperature=i % 2 * 3.0, sampling_seed=i)
        for i, prompt in enumerate(language.prompts(128, seed=2, longest=50))
    ]
    flags = fixed_tree(other_heads.get(head, learned_head), 3, 4, 16) + f" --dtype {dtype}"
    flags += " --speculative-algorithm EAGLE3,NGRAM --max-total-tokens 1024" * (head == "fused")
    with colocated(learned, f"{PLAIN} --dtype {dtype}") as plain, split(learned, flags, transport=transport) as cluster:
        with ThreadPoolExecutor(128) as pool:
            responses = list(
                pool.map(lambda i: time.sleep(i * 0.002) or cluster.ok("/generate", bodies[i]), range(128))
            )
        assert [r["output_ids"] for r in responses] == [r["output_ids"] for r in plain.all_at_once(bodies)]
        assert cluster.total("handoff_failures") == 0
        if head in ("trained", "fused"):
            assert cluster.ok("/server_info")["internal_states"][0]["avg_spec_accept_length"] > 2
        if head == "fused":  # these outgrow the room that admission leaves
            longer = [
                generate_body(prompt, 200, temperature=i % 2 * 3.0, sampling_seed=i)
                for i, prompt in enumerate(language.prompts(16, seed=3, longest=20))
            ]
            expected = [r["output_ids"] for r in plain.all_at_once(longer)]
            assert [r["output_ids"] for r in cluster.all_at_once(longer)] == expected
            assert cluster.total("preemptions") > 0


def test_every_prompt_length_and_a_first_token_that_ends_the_request(learned, learned_head):
    bodies = [generate_body(random_prompt(length), 8) for length in range(1, 2 * 16 + 17)]
    with colocated(learned, PLAIN) as plain, split(learned, fixed_tree(learned_head, 3, 4, 16)) as cluster:
        assert [r["output_ids"] for r in cluster.all_at_once(bodies)] == [
            r["output_ids"] for r in plain.all_at_once(bodies)
        ]
        first = plain.generate("abc", 1)
        for options in ({"tokens": 1}, {"stop_token_ids": first["output_ids"]}, {"stop": first["text"]}):
            assert cluster.ids("abc", **options) == first["output_ids"]


def test_workers_with_different_heads_are_never_paired(learned, learned_head, other_heads):
    with split(learned, "", fixed_tree(learned_head), fixed_tree(other_heads["narrow"])) as cluster:
        message = cluster.call("/ready")[1]["error"]["message"]
    assert all(
        part in message for part in ("draft_weights is", "last_hidden float32[1, 64]", "last_hidden float32[1, 40]")
    )


@pytest.mark.parametrize("draft", ["EAGLE3", "STANDALONE"])
def test_a_fused_tree_has_the_strengths_of_both(learned, learned_head, draft):
    def first_and_repeat(algorithm):
        flags = fixed_tree(learned_head if draft == "EAGLE3" else learned, 2, 1, 12)
        with split(learned, f"{flags} --speculative-algorithm {algorithm}") as cluster:
            return cluster.steps(PROMPTS[0], 31), cluster.steps(PROMPTS[0], 31)

    model, ngram, fused = map(first_and_repeat, [draft, "NGRAM", f"{draft},NGRAM"])
    assert fused[0] <= model[0] < ngram[0]
    assert fused[1] <= ngram[1] < model[1]


@pytest.mark.parametrize("head", ["trained", "narrow"])
def test_a_worker_warns_once_when_acceptance_collapses(learned, learned_head, other_heads, caplog, head):
    with colocated(learned, f"--speculative-draft-model-path {other_heads.get(head, learned_head)}") as cluster:
        cluster.all_at_once([generate_body(prompt, 40) for prompt in language.prompts(64, seed=3)])
    assert caplog.text.count("Acceptance has collapsed") == (head == "narrow")


def test_the_three_command_deployment(learned, learned_head):
    worker = (
        f"pdspec.launch_server --model {learned} --speculative-algorithm EAGLE "
        f"--speculative-draft-model-path {learned_head} --speculative-num-steps 3 --speculative-eagle-topk 4 "
        "--speculative-num-draft-tokens 16 --cuda-graph-max-bs 8 --device cpu"
    )
    with contextlib.ExitStack() as stack, colocated(learned, PLAIN) as plain:
        prefill = stack.enter_context(Process(f"{worker} --disaggregation-mode prefill"))
        decode = stack.enter_context(Process(f"{worker} --disaggregation-mode decode --base-gpu-id 1"))
        balancer = stack.enter_context(
            Process(f"pdspec.mini_lb --prefill {prefill.url} --decode {decode.url} --host 127.0.0.1")
        )
        balancer.wait_ready()
        assert [balancer.ids(prompt, TOKENS) for prompt in PROMPTS] == [plain.ids(prompt, TOKENS) for prompt in PROMPTS]
        # These flags leave the budget on.
        # The clock decides how many draft tokens are verified, but not how good they are.
        assert decode.metric("guesses_accepted_total") > 0.9 * decode.metric("guesses_reached_total")
        assert balancer.total("handoff_bytes") > 0 == balancer.total("handoff_failures")
        balancer.wait_idle()
