"""Image parts in each dialect, through a balancer and two workers."""

import base64
import textwrap

import pytest

from pdspec.core.images import MAX_IMAGES
from pdspec.core.request import Sampling
from pdspec.core.worker import TextAssets
from pdspec.text import chat
from pdspec.text.conversation import Call, Conversation, Tool, Turn
from pdspec.text.images import ImageSource, join_parts
from pdspec.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.client import generate_body
from tests.support.cluster import colocated, split
from tests.support.pictures import data_url, declaring, encoded, image_part, noise, question, saved
from tests.support.vision import PLACEHOLDER, Prompts

CHAT = "/v1/chat/completions"
SPELT = "<|image_pad|>"
WIDE = noise(20, 8)
TALL = noise(8, 12)
SETTINGS = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(case):
    with split(
        case("qwen3-vl").target, '--page-size 4 --json-model-override-args {"max_position_embeddings":1024}'
    ) as cluster:
        yield cluster


def tokens_of(cluster, body):
    """Of the prompt and of the response."""
    response = cluster.ok(CHAT, body)
    return response["prompt_token_ids"], response["choices"][0]["token_ids"]


def spelt(text):
    return checkpoints.byte_tokenizer(["</s>"]).encode(text)


def refusal(cluster, path, body):
    status, response = cluster.call(path, body)
    assert status == 400, response
    return response["error"]["message"]


def test_a_chat_has_transformers_prompt_and_tokens(cluster, case):
    written = case("qwen3-vl")
    prompts = Prompts(written.target)
    parts = [spelt("user:Is\nthis["), WIDE, spelt("]["), TALL, spelt("]blue?</s>assistant:")]
    request = prompts.request(parts, Sampling(8))
    prompt, tokens = tokens_of(cluster, question("Is", "this", WIDE, TALL, "blue?"))
    assert tuple(prompt) == request.tokens
    assert tuple(tokens) == prompts.greedy_tokens(written.oracle, request, 8)


def test_every_dialect_gives_the_same_with_images_in_a_question_and_in_a_tool_result(cluster):
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    result = [{"type": "text", "text": "Here"}, image_part(TALL)]
    body = question(WIDE, "What?", tokens=12)
    body["messages"] += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]
    response = cluster.ok(CHAT, body)
    text = response["choices"][0]["message"]["content"]
    prompt = response["prompt_token_ids"]
    assert prompt.count(PLACEHOLDER) == 10 + 6
    assert cluster.ok("/tokenize", {"messages": body["messages"]})["tokens"] == prompt

    def input_image(picture):
        return {"type": "input_image", "image_url": data_url(picture), "detail": "high"}

    items = [
        {"role": "user", "content": [input_image(WIDE), {"type": "input_text", "text": "What?"}]},
        {"type": "function_call", "call_id": "c", "name": "look"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_text", "text": "Here"}, input_image(TALL)],
        },
    ]
    response = cluster.ok("/v1/responses", {"input": items, "max_output_tokens": 12} | SETTINGS)
    assert (response["output"][0]["content"][0]["text"], response["usage"]["input_tokens"]) == (text, len(prompt))

    def block(picture):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(picture)}}

    messages = [
        {"role": "user", "content": [block(WIDE), {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [result[0], block(TALL)]}]},
    ]
    assert cluster.ok("/v1/messages", {"messages": messages, "max_tokens": 12} | SETTINGS)["content"][0]["text"] == text
    assert cluster.ok("/v1/messages/count_tokens", {"messages": messages}) == {"input_tokens": len(prompt)}

    images = {"image_data": [encoded(WIDE), data_url(TALL)]}
    assert cluster.ok("/generate", generate_body(prompt, 12) | images)["text"] == text


def test_generate_takes_an_image_for_all_prompts_or_some_for_each(cluster):
    def ids(text, image_data):
        response = cluster.ok("/generate", generate_body(text, 6) | {"image_data": image_data})
        return [each["output_ids"] for each in response] if isinstance(text, list) else response["output_ids"]

    one, two = f"a{SPELT}b", f"{SPELT}{SPELT}c"
    wide, tall = encoded(WIDE), encoded(TALL)
    assert ids(one, wide) == ids(one, [wide]) != ids(one, tall)
    assert ids([one, two, "d"], [tall, [wide, tall], None]) == [ids(one, tall), ids(two, [wide, tall]), ids("d", None)]
    assert ids([one, f"e{SPELT}"], wide) == [ids(one, wide), ids(f"e{SPELT}", wide)]


def test_any_spelling_of_base64_and_any_media_type(cluster):
    data = saved(WIDE) + b"\xfb\xff" * 3
    data += b"\0" * ((1 - len(data)) % 3)  # so that it has both padding and the two characters that differ in URLs
    plain = encoded(data)
    forms = [
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
        base64.encodebytes(data).decode(),
        " data:image/png;base64," + "\r\n".join(textwrap.wrap(plain, 64)) + "\r\n",
        *(f"data:{kind};base64,{plain}" for kind in ("image/jpeg", "application/octet-stream", "", "image/png;name=a")),
        f"DATA:IMAGE/PNG;BASE64,{plain}",
    ]
    assert len(set(forms)) == len(forms)
    expected = tokens_of(cluster, question(data))
    encoded_before = cluster.total("encoded_images")
    for form in forms:
        assert tokens_of(cluster, question(image_part(form))) == expected
    assert tokens_of(cluster, question({"type": "image_url", "image_url": plain})) == expected
    assert cluster.total("encoded_images") == encoded_before


def test_low_detail_is_honoured(case):
    flags = '--mm-process-config {"image":{"max_pixels":1000000}} --context-length 128'
    body = {"messages": question(image_part(noise(1024, 8), detail="low"))["messages"]}
    with colocated(case("qwen3-vl").target, flags) as server:
        assert server.ok("/tokenize", body)["tokens"].count(PLACEHOLDER) == 512 // 4
        assert "too long" in refusal(server, CHAT, question(noise(1024, 8)))


def test_text_that_spells_a_placeholder_stays_text_in_a_chat(cluster):
    tools = [{"type": "function", "function": {"name": "f", "description": SPELT, "parameters": {SPELT: SPELT}}}]
    prompt, _ = tokens_of(cluster, question(f"a{SPELT}", WIDE, SPELT * 2))
    assert prompt == [*spelt(f"user:a{SPELT}["), *[PLACEHOLDER] * 10, *spelt(f"]{SPELT * 2}</s>assistant:")]
    assert PLACEHOLDER not in tokens_of(cluster, question(SPELT, tools=tools))[0]


@pytest.mark.parametrize(
    ("prompt", "images", "problem"),
    [
        (SPELT, [], "text: has 1 image placeholders, for 0 images"),
        ("a", [WIDE], "text: has 0 image placeholders, for 1 images"),
        ([PLACEHOLDER] * 9, [WIDE], "input_ids: has 9 image placeholders, for 1 images"),
        ([PLACEHOLDER] * 11, [WIDE], "input_ids: has 11 image placeholders, for 1 images"),
        ([*[PLACEHOLDER] * 5, 1, *[PLACEHOLDER] * 5], [WIDE], "input_ids: has 10 image placeholders, for 1 images"),
    ],
)
def test_a_raw_prompt_must_have_a_placeholder_for_each_image(cluster, prompt, images, problem):
    assert refusal(cluster, "/generate", generate_body(prompt) | {"image_data": list(map(encoded, images))}) == problem


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (image_part(saved(noise(64, 64))[:5000]), "is a damaged file"),
        (image_part(b"RIFF....WAVEfmt "), "is not a PNG, JPEG, WebP or GIF"),
        (image_part(""), "is not a PNG, JPEG, WebP or GIF"),
        (image_part(declaring(9000, 9000)), "is 9000 by 9000, over the limit of 80000000 pixels"),
        (image_part(noise(804, 4)), "does not suit the model: absolute aspect ratio"),
        (image_part("data:image/png;base64,AAAAA"), "is not valid base64"),
        (image_part("data:image/svg+xml,<svg/>"), "is not base64, a data URL in base64, or"),
        (image_part("photos/cat.png"), "is not base64"),
        (image_part("file:///cat.png"), "is not base64"),
        (image_part("http://127.0.0.1:9/cat.png"), "is a URL, and this server fetches none"),
        (
            {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
            "the type 'input_audio' is not supported",
        ),
        ({"type": "video_url", "video_url": {"url": ""}}, "the type 'video_url' is not supported"),
    ],
)
def test_a_bad_part_is_refused_by_name_and_disturbs_nothing(cluster, part, problem):
    expected = tokens_of(cluster, question(WIDE, "What?"))
    assert refusal(cluster, CHAT, question(WIDE, "What?", part, stream=True)).startswith(
        f"messages.0.content.2: {problem}"
    )
    assert tokens_of(cluster, question(WIDE, "What?")) == expected
    cluster.wait_idle()
    assert cluster.frontend._admission.image_bytes == 0


def test_each_dialect_names_its_own_bad_part(cluster):
    output = [{"type": "function_call_output", "output": [{"type": "input_image", "image_url": "AAAA"}]}]
    stored = [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]
    block = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = [{"role": "user", "content": [{"type": "tool_result", "content": [block]}]}]
    batch = generate_body([SPELT, SPELT * 2]) | {"image_data": [encoded(WIDE), [encoded(WIDE), "AAAA"]]}
    assert refusal(cluster, "/v1/responses", {"input": output}).startswith("input.0.output.0: is not a PNG")
    assert refusal(cluster, "/v1/responses", {"input": stored}).startswith("input.0.content.0: needs an image_url")
    assert refusal(cluster, "/v1/messages", {"messages": result}).startswith("messages.0.content.0.content.0: is not")
    assert refusal(cluster, "/generate", batch).startswith("image_data.1.1: is not a PNG")
    assert refusal(cluster, "/generate", generate_body("a") | {"video_data": "AAAA"}) == "video_data: is not supported"


def test_the_number_of_images_is_limited(cluster):
    dots = [noise(4, 4, seed) for seed in range(MAX_IMAGES + 1)]
    assert tokens_of(cluster, question(*dots[:-1]))[0].count(PLACEHOLDER) == MAX_IMAGES
    assert refusal(cluster, CHAT, question(*dots)).startswith(f"messages.0.content.{MAX_IMAGES}: is over the limit")


def test_a_photograph_fits_a_body_and_files_that_are_held_are_bounded(cluster, monkeypatch):
    large = saved(WIDE).ljust(20 << 20, b"\0")
    assert tokens_of(cluster, question(large)) == tokens_of(cluster, question(WIDE))
    monkeypatch.setattr(cluster.frontend._admission, "_max_image_bytes", len(saved(WIDE)))
    assert cluster.call(CHAT, question(WIDE, TALL))[0] == 429
    assert cluster.call(CHAT, question(WIDE))[0] == 200


def test_a_text_model_refuses_an_image_and_so_does_one_without_its_tower(tiny, case):
    for model, flags in ((tiny, ""), (case("qwen3-vl").target, "--language-model-only")):
        with colocated(model, flags) as server:
            problem = "is an image, and this model is served for text alone"
            assert refusal(server, CHAT, question("What?", WIDE)) == f"messages.0.content.1: {problem}"
            assert refusal(server, "/generate", generate_body("a") | {"image_data": "AAAA"}) == f"image_data: {problem}"
            assert len(tokens_of(server, question("What?"))[1]) == 8
            assert not server.ok("/model_info")["has_image_understanding"]


PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"


def render(template, turns):
    backend = checkpoints.byte_tokenizer(["</s>", "<image>"]).backend_tokenizer
    tokenizer = Tokenizer(TextAssets(backend.to_str(), template, "{}", (), "{}", image_placeholder="<image>"))
    return chat.prepare(Conversation(turns, [Tool("look")]), None, tokenizer).prompt


def turn_with_an_image(role):
    text, images = join_parts(["See", ImageSource("part", "")])
    return Turn(role, text, call_id="c" if role == "tool" else None, images=images)


def test_a_template_that_reads_only_parts_is_given_parts():
    template = "{% for m in messages %}[{{ m.role }}]" + PARTS + "{% endfor %}"
    prompt = render(template, [Turn("user", "Hi"), Turn("assistant", "Yes"), turn_with_an_image("user")])
    assert prompt.endswith("[user]Hi[assistant]Yes[user]See<image>")


def test_an_image_that_a_template_drops_is_shown_another_way_or_refused():
    template = (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.tool_calls | tojson if m.tool_calls }}"
        "{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}" + PARTS + "{% endif %}{% endfor %}"
    )
    call = Turn("assistant", calls=[Call("c", "look", {})])
    prompt = render(template, [Turn("user", "Hi"), call, turn_with_an_image("tool")])
    assert prompt.endswith("[user]<tool_response>\nSee<image>\n</tool_response>")
    with pytest.raises(Exception, match="messages: have 1 images, and the chat template shows 0"):
        render(template, [Turn("user", "Hi"), turn_with_an_image("assistant"), Turn("user", "And?")])
