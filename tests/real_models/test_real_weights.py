"""Published checkpoints that are too large for `make test`. Only one is in memory at a time."""

import json

import pytest

from tests.real_models.download import GRANITE, GRANITE_MOE, SMOLLM3, download
from tests.real_models.reference import NEW_TOKENS, expected_file, template_with_fixed_date
from tests.support.client import generate_body, wait_until
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(1200)  # with the download

SMALL = "--max-total-tokens 1024 --no-speculative-adaptive"
LOGPROB_TOLERANCE = 2e-3
LOAD_SECONDS = 600  # the usual limit on a start is for tiny models, and these may come from a cold disk


def loaded(server):
    wait_until(lambda: server.process.poll() is not None or server.ready(), LOAD_SECONDS, interval=0.5)
    return server.wait_ready()


def expected_cases(name):
    return json.loads(expected_file(name).read_text())["cases"]


@pytest.mark.parametrize(("name", "is_split"), [(SMOLLM3, False), (GRANITE, False), (GRANITE_MOE, True)])
def test_float32_gives_the_greedy_tokens_of_transformers(name, is_split, tmp_path):
    download(name)
    cases = expected_cases(name)
    *texts, chat = cases
    template = tmp_path / "template.jinja"
    template.write_text(template_with_fixed_date(name))
    flags = f"--dtype float32 --chat-template {template} {SMALL}"
    command = "up --speculative-num-draft-tokens 4" if is_split else "serve --speculative-algorithm NONE"
    with Process(f"pdspec {command} --model {name} {flags}") as server:
        loaded(server)
        if is_split:
            server.wait_for_all_roles()
        prompts = [case["text"] for case in texts] + [chat["prompt_ids"]]
        options = {"return_logprob": True}
        bodies = [generate_body(prompt, NEW_TOKENS, ignore_eos=False) | options for prompt in prompts]
        responses = server.all_at_once(bodies)
        if is_split:
            assert server.metric("placements_total", route="split") == len(bodies)
            assert server.total("handoff_bytes") > 0 == server.total("handoff_failures")
        for response, case in zip(responses, cases, strict=True):
            assert response["meta_info"]["prompt_tokens"] == len(case["prompt_ids"])
            assert response["output_ids"] == case["output_ids"]
            logprobs = [logprob for logprob, *_ in response["meta_info"]["output_token_logprobs"]]
            assert logprobs == pytest.approx(case["logprobs"], abs=LOGPROB_TOLERANCE)

        body = {"messages": chat["messages"], "temperature": 0, "max_tokens": NEW_TOKENS, "separate_reasoning": False}
        response = server.ok("/v1/chat/completions", body)
        assert response["usage"]["prompt_tokens"] == len(chat["prompt_ids"])
        assert response["choices"][0]["message"]["content"] == chat["output_text"]


def test_a_mixture_of_experts_answers_with_one_flag():
    download(GRANITE_MOE)
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 300}
    with Process(f"pdspec up --model {GRANITE_MOE}") as server:
        response = loaded(server).ok("/v1/chat/completions", body | {"temperature": 0})
        assert "Paris" in response["choices"][0]["message"]["content"]
        assert response["choices"][0]["finish_reason"] == "stop"
        wait_until(lambda: server.metric("expert_imbalance", layer="23") >= 1)


def test_in_bfloat16_split_equals_colocated():
    download(SMOLLM3)
    bodies = [
        generate_body(case["prompt_ids"][-70:], NEW_TOKENS, temperature=0.8 * (seed % 2), sampling_seed=seed)
        | {"return_logprob": True}
        for seed, case in enumerate(expected_cases(SMOLLM3))
    ]

    def tokens_and_logprobs(server):
        return [response["meta_info"]["output_token_logprobs"] for response in server.all_at_once(bodies)]

    flags = f"--model {SMOLLM3} --dtype bfloat16 {SMALL}"
    with Process(f"pdspec serve {flags} --speculative-algorithm NONE") as colocated:
        expected = tokens_and_logprobs(loaded(colocated))
    with Process(f"pdspec up {flags} --speculative-num-draft-tokens 3 --chunked-prefill-size 32") as split:
        assert tokens_and_logprobs(loaded(split).wait_for_all_roles()) == expected
        assert split.metric("placements_total", route="split") == len(bodies)
        assert split.total("handoff_bytes") > 0
        assert split.total("handoff_failures") == 0
