import os
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.conformance import cases
from tests.support.pictures import image_part, noise, saved
from tests.support.processes import Process

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"


def open_browser(playwright):
    options = {"args": QUIET, "chromium_sandbox": os.getuid() != 0}
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), **options)


def test_it_asks_for_the_key_shows_the_cluster_and_marks_drafted_tokens(tiny):
    flags = f"--model {tiny} --max-total-tokens 2048 --no-speculative-adaptive --api-key k"
    with Process(f"pdspec up {flags}", key="k") as cluster, sync_playwright() as playwright:
        page = open_browser(playwright).new_page()
        fetched = []
        errors = []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(cluster.wait_for_all_roles().url)
        expect(page.locator("#problems")).to_contain_text("needs its API key")
        expect(page.locator("#workers tr")).to_have_count(0)
        page.fill("#key", "k")
        page.click("text=Unlock")
        expect(page.locator("#workers tr")).to_contain_text(["prefill", "decode"])
        expect(page.locator("#attach")).to_be_hidden()

        def respond_in_markup(route):  # the tiny model writes what a grammar tells it to
            regex = MARKUP.replace("(1)", "[(]1[)]")
            route.continue_(post_data=route.request.post_data_json | {"regex": regex})

        page.route("**/v1/chat/completions", respond_in_markup)
        page.fill("#prompt", MARKUP)
        page.click("text=Send")
        expect(page.locator("#timing")).to_contain_text(re.compile("queued.*prefilling.*transferring.*decoding"))
        expect(page.locator("#response")).to_have_text(MARKUP)
        assert page.locator("#response mark").count() > len(MARKUP) / 2
        assert page.locator("img").count() == 0
        expect(page.locator("#accepted")).to_contain_text(re.compile(r"\d"))

        cluster.ok("/admin/configure", {"url": cluster.workers()[0]["url"], "cordon": True})
        expect(page.locator("#workers tr").first).to_contain_text("cordoned")
        assert not errors
        assert all(url.startswith(cluster.url) for url in fetched)


def test_it_attaches_a_picture(tmp_path):
    target = cases.write("qwen3-vl", tmp_path).target
    picture = saved(noise(12, 8))
    with Process(f"pdspec serve --model {target} --max-total-tokens 2048") as server, sync_playwright() as playwright:
        page = open_browser(playwright).new_page()
        page.goto(server.wait_ready().url)
        expect(page.locator("#attach")).to_be_visible()

        def send(data):
            if data:
                page.set_input_files("#pictures", {"name": "a.png", "mimeType": "image/png", "buffer": data})
            with page.expect_request("**/v1/chat/completions") as sent:
                page.click("text=Send")
            return sent.value.post_data_json["messages"][0]["content"]

        assert send(picture) == [image_part(picture), {"type": "text", "text": "Why is the sky blue?"}]
        expect(page.locator("#timing")).to_contain_text("tokens in")
        assert server.total("encoded_images") == 1
        send(picture[:60])
        expect(page.locator("#error")).to_contain_text("messages.0.content.0: is a damaged file")
        page.click("text=Remove")
        assert send(None) == "Why is the sky blue?"
