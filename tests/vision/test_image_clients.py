"""Pictures from `pdspec.Engine` and `pdspec chat`."""

import io

import pytest

import pdspec
from pdspec.launch.cli import main
from tests.support.client import generate_body
from tests.support.cluster import TOKEN, colocated
from tests.support.pictures import encoded, noise, question, saved

PICTURE = noise(12, 8)
PROMPT = "a<|image_pad|>b"
GREEDY = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(case):
    with colocated(case("qwen3-vl").target) as server:
        yield server


def test_an_engine_takes_a_picture_a_path_bytes_or_base64(case, server, tmp_path):
    file = tmp_path / "picture.png"
    file.write_bytes(saved(PICTURE))
    expected = server.ok("/generate", generate_body(PROMPT, 8) | {"image_data": encoded(PICTURE)})["output_ids"]
    chat = server.ok("/v1/chat/completions", question(PICTURE, "What?"))["choices"]
    forms = [PICTURE, file, saved(PICTURE), encoded(PICTURE), [PICTURE]]
    with pdspec.Engine(model_path=case("qwen3-vl").target, max_total_tokens=1024, threads=1) as engine:
        assert engine.generate(PROMPT, GREEDY, image_data=PICTURE)["output_ids"] == expected
        for image_data in (forms, file):
            responses = engine.generate([PROMPT] * len(forms), GREEDY, image_data=image_data, use_tqdm=False)
            assert [response["output_ids"] for response in responses] == [expected] * len(forms)
        assert engine.chat(**question({"type": "image_url", "image_url": {"url": PICTURE}}, "What?"))["choices"] == chat
        with pytest.raises(pdspec.RequestError, match=r"image_data: has an image that cannot be read.*absent"):
            engine.generate(PROMPT, GREEDY, image_data=tmp_path / "absent.png")
        with pytest.raises(pdspec.RequestError, match="image_data: is not base64"):
            engine.generate(PROMPT, GREEDY, image_data=str(file))


def test_the_terminal_client_attaches_pictures_to_the_next_message(server, tmp_path, monkeypatch, capsys):
    file = tmp_path / "my picture.jpg"
    file.write_bytes(saved(noise(8, 8), "JPEG"))
    notes = tmp_path / "notes.txt"
    notes.write_text("hello")
    lines = [
        f"/image {tmp_path}/absent.png",
        f"/image {notes}",
        f"/image {file}",
        f"/image '{file}'",
        "What?",
        "/clear",
        "Hi",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    before = server.total("prompt_tokens")
    assert main(f"chat --url {server.url} --api-key {TOKEN} --max-tokens 4".split()) == 0
    printed = capsys.readouterr()
    assert printed.out.count("[my picture.jpg, 8 by 8") == 2
    assert "absent.png: [Errno 2]" in printed.err
    assert "notes.txt: is not a PNG" in printed.err
    bodies = [question(file.read_bytes(), file.read_bytes(), "What?"), question("Hi")]
    assert server.total("prompt_tokens") - before == sum(server.ok("/tokenize", body)["count"] for body in bodies)
