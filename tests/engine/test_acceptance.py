"""A fault in speculation leaves the text right, so these count steps."""

import pytest

from pdspec.engine.costs import rough_costs
from pdspec.kernels.native import NativeKernels
from tests.support.checkpoints import SMOL, random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, split
from tests.support.costs import fix_costs
from tests.support.processes import TRANSPORTS

PROMPTS = [random_prompt(length) for length in (1, 16, 31, 32, 45, 90)]


def steps(cluster):
    return [cluster.steps(prompt, 48) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expected(tiny, tiny_draft):
    with colocated(tiny, fixed_tree(tiny_draft)) as cluster:
        counts = steps(cluster)
    assert all(12 <= count < 40 for count in counts)
    assert sum(counts) > 13 * len(counts), "the draft must sometimes be wrong"
    return counts


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_split_costs_no_steps(tiny, tiny_draft, transport, expected):
    prefill = "--chunked-prefill-size 7 --speculative-num-steps 1"
    with split(tiny, fixed_tree(tiny_draft), prefill, transport=transport) as cluster:
        assert steps(cluster) == expected
        cold_bytes = cluster.total("handoff_bytes")
        assert steps(cluster) == expected
        assert cluster.total("handoff_bytes") < 1.5 * cold_bytes, "pages that decode has cached must not move"
        cluster.ok("/flush_cache", {})
        responses = cluster.all_at_once([generate_body(prompt, 48) for prompt in PROMPTS])
        assert [response["meta_info"]["spec_verify_ct"] for response in responses] == expected


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_draft_kv_lost_in_transit_costs_steps_but_not_tokens(tiny, tiny_draft, transport, expected):
    def lose_draft_half(read, pool, local):
        read()
        pool[list(local), pool.shape[1] // 2 :] = 0

    with split(tiny, fixed_tree(tiny_draft), transport=transport) as cluster, colocated(tiny, PLAIN) as plain:
        cluster.intercept_reads(lose_draft_half)
        assert sum(steps(cluster)) > 1.2 * sum(expected)
        assert cluster.ids(PROMPTS[-1]) == plain.ids(PROMPTS[-1])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.8, "sampling_seed": 3}], ids=str)
@pytest.mark.parametrize("start", [colocated, split])
def test_a_target_drafting_for_itself_accepts_all_of_each_chain(tiny, start, sampling):
    with start(tiny, fixed_tree(tiny, 4, 1, 5)) as cluster:
        for response in cluster.all_at_once([generate_body(prompt, 51, **sampling) for prompt in PROMPTS]):
            assert (response["meta_info"]["spec_verify_ct"], response["meta_info"]["spec_accept_rate"]) == (10, 1)
        state = {
            "avg_spec_accept_length": 5,
            "effective_max_running_requests_per_dp": 128,
            "memory_usage": {"token_capacity": 8192},
        }
        if start is split:
            state["dp_size"] = 1
        assert cluster.ok("/server_info")["internal_states"] == [state]


@pytest.mark.parametrize("source", ["standalone", "ngram"])
def test_some_accepted_path_leaves_the_first_branch(tiny, tiny_draft, monkeypatch, source):
    later_siblings = []
    accept = NativeKernels.accept

    def watched(self, trees, num_draft_tokens, samples):
        accepted = accept(self, trees, num_draft_tokens, samples)
        parents = trees.parents[0].tolist()
        path = accepted.path[0, 1 : 1 + accepted.depth[0]].tolist()
        later_siblings.extend(node for node in path if parents[node] in parents[1:node])
        return accepted

    monkeypatch.setattr(NativeKernels, "accept", watched)
    with colocated(tiny, PLAIN) as plain:
        expected = plain.ids(PROMPTS[2], 60)
    with colocated(tiny, fixed_tree(tiny_draft) if source == "standalone" else "--no-speculative-adaptive") as cluster:
        # Teach the true continuation once, and a false one twice.
        text = PROMPTS[2] + expected
        false_text = [*text[:35], (text[35] + 1) % 256]
        for lesson in (text, false_text, false_text):
            cluster.generate(lesson, 0)
        assert cluster.ids(PROMPTS[2], 60) == expected
    assert later_siblings


def test_drafting_stops_where_the_draft_context_ends(tiny, tmp_path):
    short = save(tmp_path, random_model(max_position_embeddings=40))
    with split(tiny, fixed_tree(short, 4, 1, 5)) as cluster, colocated(tiny, PLAIN) as plain:
        assert cluster.ids(PROMPTS[1], 60) == plain.ids(PROMPTS[1], 60)
        assert cluster.steps(PROMPTS[1], 60) == 6 + 29


def test_ngram_learns_from_earlier_responses_until_flushed(tiny):
    with split(tiny, "--no-speculative-adaptive") as cluster:
        first = cluster.steps(PROMPTS[1], 60)
        again = cluster.steps(PROMPTS[1], 60)
        cluster.ok("/flush_cache", {})
        assert again < 15 < first == cluster.steps(PROMPTS[1], 60)


def test_ngram_exceeds_two_tokens_a_step_when_a_real_model_copies(monkeypatch):
    fix_costs(monkeypatch, rough_costs("cpu"))
    text = "The ferry leaves the north pier at dawn, calls at three islands, and returns with the post before dusk."
    prompt = f"<|im_start|>user\nRepeat this exactly: {text}<|im_end|>\n<|im_start|>assistant\n"
    with split(SMOL, "--threads 2 --max-total-tokens 1024") as cluster:
        response = cluster.generate(prompt, 24, ignore_eos=False)
    assert text[:60] in response["text"]
    assert response["meta_info"]["spec_accept_length"] > 2
