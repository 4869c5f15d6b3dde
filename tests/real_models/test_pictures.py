"""SmolVLM-256M-Instruct looks at drawn pictures, through the split."""

import pytest
import torch
import transformers

from tests.real_models.download import SMOLVLM, download
from tests.support.pictures import drawn, lettered, question
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(900)  # with the download

WIDE = (1024, 256)  # four tiles and the whole; a square picture would have 17
TALL = (200, 900)
NEW_TOKENS = 24
RED_CIRCLE = drawn("circle", "red", WIDE)
# Each is a user's turn, and words that a true answer has.
CASES = [
    ([RED_CIRCLE, "Describe this picture."], ["red", "circle"]),
    ([drawn("square", "blue", WIDE), "Describe this picture."], ["blue", "rectangle"]),
    ([RED_CIRCLE, drawn("circle", "green", TALL), "What colour is the second picture's circle?"], ["green"]),
    (["What word is written here?", lettered("HELLO", WIDE)], ["hello"]),
]


def by_transformers(model, processor, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[part for part in parts if not isinstance(part, str)], return_tensors="pt")
    prompt_ids = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    return prompt_ids, output[0, len(prompt_ids) :].tolist()


def test_float32_through_the_split_gives_the_greedy_tokens_of_transformers():
    download(SMOLVLM)
    with Process(f"pdspec up --model {SMOLVLM} --dtype float32 --max-total-tokens 4096") as cluster:
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
        model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        cluster.wait_for_all_roles()
        for parts, words in CASES:
            response = cluster.ok("/v1/chat/completions", question(*parts, tokens=NEW_TOKENS, ignore_eos=False))
            (choice,) = response["choices"]
            assert (response["prompt_token_ids"], choice["token_ids"]) == by_transformers(model, processor, parts)
            assert [word for word in words if word in choice["message"]["content"].lower()] == words, choice

        assert cluster.metric("placements_total", route="split") == len(CASES)
        assert cluster.total("handoff_bytes") > 0 == cluster.total("handoff_failures")
        prefill, decode = cluster.workers()
        assert (prefill["encoded_images"], decode["encoded_images"]) == (4, 0)
