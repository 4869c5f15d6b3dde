"""The status page in chromium, against real processes. Each test leaves the shared cluster whole."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conformance import cases
from tests.deploy.browsing import (
    LEAST_CONTRAST,
    LISTEN,
    NO_FIGURES,
    Proxy,
    expect_down,
    expect_serving,
    frozen,
    row,
    send,
    start_long_response,
    steer,
    worker_process,
)
from tests.support import checkpoints
from tests.support.client import Client, random_prompt
from tests.support.pictures import image_part, noise, saved
from tests.support.processes import Process

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img/src=x/onerror=alert(1)>"
KEY = "clé"
TOKEN = "a-cluster-token"
SECRETS = f"--api-key {KEY} --cluster-token {TOKEN}"
CONTEXT = 131072  # so that a response lasts until it is stopped
DURATION = re.compile(r"^[\d.]+ m?s$")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, storage):
    model = checkpoints.random_model(max_position_embeddings=CONTEXT)
    folder = checkpoints.save(tmp_path_factory.mktemp("long"), model)
    flags = f"--model {folder} --served-model-name {MARKUP} --max-total-tokens {CONTEXT} --no-speculative-adaptive"
    flags += f" --threads 1 --hicache-storage-dir {storage} --hicache-size 0.1"
    with Process(f"pdspec up {flags} {SECRETS}", key=TOKEN) as cluster:
        yield cluster.wait_for_all_roles()


@pytest.fixture(scope="module")
def colocated(tmp_path_factory):
    """It takes images, and has a short context."""
    target = cases.write("qwen3-vl", tmp_path_factory.mktemp("vision")).target
    with Process(f"pdspec serve --model {target} --max-total-tokens 2048") as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def browser():
    options = {"args": QUIET, "chromium_sandbox": os.getuid() != 0}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), **options)


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise nothing, break no policy, and ask only its own server."""
    faults = []

    def visit(url, key=KEY, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(f"{url}/")
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        return page

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []


def second_balancer(cluster, port=None):
    urls = " ".join(worker["url"] for worker in cluster.workers())
    return Process(f"pdspec lb --worker-urls {urls} {SECRETS} --drain-timeout 120 --auto-balance", port, key=TOKEN)


def test_only_the_pages_own_files_are_open(cluster):
    with contextlib.closing(Client(cluster.url).send("/")) as connection:
        policy = connection.getresponse().getheader("content-security-policy")
    assert "script-src 'self';" in policy
    assert "unsafe" not in policy
    assert Client(cluster.url).call("/status/main.js")[0] == 200
    for path in ("/status/other.js", "/status/../roster.py", "/status/%2e%2e%2froster.py", "/server_info"):
        assert Client(cluster.url).call(path)[0] == 401
    assert cluster.call("/status/..%2froster.py")[0] == cluster.call("/status/other.js")[0] == 404


def test_a_wrong_key_is_refused_and_the_keyboard_does_everything(cluster, visit):
    page = visit(cluster.url, key=None)
    keyboard = page.keyboard
    expect(page.locator("#state")).to_have_text("Locked")
    expect(page.locator("#content")).to_be_hidden()
    for wrong in ("wrong", "鍵"):
        expect(page.get_by_label("API key")).to_be_focused()
        keyboard.insert_text(wrong)
        with page.expect_response(lambda response: "x-api-key" in response.request.headers):
            keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("That key was refused")
    keyboard.insert_text(KEY)
    keyboard.press("Enter")
    expect_serving(page)

    def tab_to(control):
        keyboard.press("Tab")
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")

    steer(page, ignore_eos=True)
    page.evaluate(LISTEN)
    tab_to(page.get_by_label("Prompt", exact=True))
    keyboard.press("Control+Enter")
    expect(page.locator("#each")).to_have_text(DURATION)
    tab_to(page.get_by_role("button", name="Send"))
    tab_to(page.get_by_role("button", name="Stop"))
    tab_to(page.get_by_role("region", name="Response"))
    keyboard.press("Shift+Tab")
    keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_focused()
    # Many tokens and some polls have come, and none was announced.
    announced = page.evaluate("window.announced")
    assert announced[:-1] == ["Waiting for the first token…", "Responding…"]
    assert announced[-1].startswith("Stopped after")


def test_drafted_tokens_are_marked_and_no_text_becomes_markup(cluster, visit):
    page = visit(cluster.url)
    expect(page.locator("#workers tr")).to_contain_text(["prefill", "decode"])
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#attach")).to_be_hidden()
    page.fill("#prompt", MARKUP)
    send(page, regex=MARKUP.replace("(1)", "[(]1[)]"))
    expect(page.locator("#progress")).to_contain_text(f"Done: {len(MARKUP) + 1} tokens in")
    expect(page.locator("#timing li")).to_contain_text(["queued", "prefilling", "transferring", "decoding"])
    expect(page.locator("#response")).to_have_text(MARKUP)
    assert page.locator("#response mark").count() > len(MARKUP) / 2
    assert page.locator("img").count() == 0
    expect(page.locator("#accepted")).to_contain_text(re.compile(r"\d"))
    expect(page.locator("#first")).to_have_text(DURATION)


def test_an_empty_or_long_prompt_and_a_full_context_are_explained(colocated, visit):
    page = visit(colocated.url, key=None)
    expect_serving(page)
    expect(page.get_by_role("heading", level=2)).to_have_text(["Workers", "Try it"])  # it has no tiers and no roles
    for prompt, complaint in [
        (" \n", "Write a prompt first."),
        ("a b " * 400, "The prompt is too long for this model, which has room for 128 tokens with the response."),
    ]:
        page.fill("#prompt", prompt)
        send(page)
        expect(page.locator("#error")).to_contain_text(complaint)
    assert colocated.metric("http_responses_total", route="/v1/chat/completions", status="400") == 1

    page.fill("#prompt", "Hello")
    send(page, ignore_eos=True)
    expect(page.locator("#progress")).to_have_text(re.compile(r"Cut off after \d+ tokens .* context is full"))
    expect(page.locator("#error")).to_be_empty()


def test_it_attaches_a_picture(colocated, visit):
    page = visit(colocated.url, key=None)
    picture = saved(noise(12, 8))
    expect(page.locator("#attach")).to_be_visible()

    def send_picture(data):
        if data:
            page.set_input_files("#pictures", {"name": "a.png", "mimeType": "image/png", "buffer": data})
        with page.expect_request("**/v1/chat/completions") as sent:
            page.get_by_role("button", name="Send").click()
        return sent.value.post_data_json["messages"][0]["content"]

    assert send_picture(picture) == [image_part(picture), {"type": "text", "text": "Why is the sky blue?"}]
    expect(page.locator("#progress")).to_contain_text("tokens in")
    assert colocated.total("encoded_images") == 1
    send_picture(picture[:60])
    expect(page.locator("#error")).to_contain_text("a.png is a damaged file")
    page.click("text=Remove")
    assert send_picture(None) == "Why is the sky blue?"


def test_time_per_token_is_current_in_mid_response_and_stop_cancels(cluster, visit):
    page = visit(cluster.url)
    expect_serving(page)
    cluster.wait_idle()
    before = cluster.ok("/server_info")["traffic"]
    start_long_response(page)
    expect(page.locator("#each")).to_have_text(DURATION)

    decode = cluster.workers()[1]["url"]
    own_page = visit(decode, key=TOKEN)
    expect(own_page.locator("#rate")).to_have_text(re.compile(r"[1-9]"))
    expect(own_page.locator("#live")).to_have_text("1 (0)")
    expect(own_page.locator("#chat")).to_be_hidden()
    own_page.close()

    with frozen(worker_process(cluster, decode)):
        expect(page.locator("#each")).to_have_text(re.compile(r"over \d+ s"))
        expect(page.locator("#state")).to_have_text("Not serving")
        expect(row(page, decode).locator(".state")).to_have_text(re.compile("unresponsive|lost"))
        expect(page.locator("#progress")).to_contain_text("No token has come for a while")
    expect_serving(page)
    expect(page.locator("#each")).to_have_text(DURATION)

    expect(page.locator("#response span").nth(300)).to_be_attached()  # the page sets no limit of its own
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#progress")).to_contain_text("Stopped after")
    cluster.wait_idle(30)
    expect(page.locator("#each")).to_have_text(NO_FIGURES[0])
    expect(page.locator("#rate")).to_have_text("0.0")
    after = cluster.ok("/server_info")["traffic"]
    assert after["time_per_token_count"] == before["time_per_token_count"]  # the response never finished
    growth = {name: after[name] - before[name] for name in after}
    assert 5 < growth["decoding_seconds"] < growth["uptime_seconds"]  # it includes the stall


def test_a_proxys_prefix_its_own_answers_and_a_stream_that_it_cuts(cluster, visit):
    with Proxy(cluster.port) as proxy:
        page = visit(proxy.url)
        expect_serving(page)
        for answer in [
            (502, "text/html", f"<h1>Bad Gateway</h1>{MARKUP}"),
            (504, "application/json", '{"error": {"message": "upstream timed out"}}'),
            (200, "text/html", "<h1>Sign in</h1>"),
        ]:
            proxy.own_answer = answer
            account = f"A proxy answered in the server's place, with status {answer[0]}."
            expect_down(page, "Unreachable", account)
            send(page)
            expect(page.locator("#error")).to_have_text(account)
        proxy.own_answer = None
        expect_serving(page)

        proxy.most_stream_lines = 8
        send(page, ignore_eos=True)
        expect(page.locator("#error")).to_have_text(re.compile(r"The response broke off after \d+ tokens"))
        expect(page.locator("#response")).to_be_visible()
        page.close()


def test_a_frozen_killed_restarted_and_draining_server(cluster, visit):
    with second_balancer(cluster) as balancer:
        page = visit(balancer.wait_ready().url)
        expect_serving(page)
        expect(page.locator("#balancing")).to_have_text("Automatic balancing is on. No role has changed yet.")
        with frozen(balancer.process):
            expect_down(page, "Not answering", "may be frozen")
        expect_serving(page)

        start_long_response(page)
        expect(page.locator("#each")).to_have_text(DURATION)
        balancer.process.kill()
        expect(page.locator("#error")).to_contain_text("The response broke off")
        expect_down(page, "Unreachable", "The server has stopped")

    with second_balancer(cluster, balancer.port) as balancer:
        expect_serving(page)
        start_long_response(page)
        balancer.process.terminate()
        expect(page.locator("#state")).to_have_text("Draining")
        expect(page.locator("#live")).to_have_text("1 (0)")
        prefill, decode = (worker["url"] for worker in balancer.workers())
        for url, state in [(prefill, "removed"), (decode, "leaving")]:
            balancer.ok("/admin/remove_worker", {"url": url})
            expect(row(page, url).locator(".state")).to_have_text(state)
        page.get_by_role("button", name="Stop").click()
        expect_down(page, "Stopped", "was draining")


def test_a_restart_between_two_polls_gives_no_false_rate(cluster, visit):
    """A proxy switches to a balancer whose totals are smaller, as a Service does among replicas."""
    cluster.ids("abc", 200)
    with second_balancer(cluster) as other, Proxy(cluster.port) as proxy:
        page = visit(proxy.url)
        other.wait_ready()
        expect(page.locator("#rate")).to_have_text("0.0")
        shown = set()
        for port in (other.port, cluster.port):
            proxy.upstream_port = port
            for _ in range(2):
                page.wait_for_event("requestfinished")
                shown.add(page.locator("#rate").text_content())
        page.close()
    assert shown <= {"0.0", NO_FIGURES[0]}


def test_a_killed_worker_keeps_its_row_for_this_page_and_a_later_one(cluster, visit):
    prefill = cluster.workers()[0]["url"]
    with second_balancer(cluster) as unwatched:
        unwatched.wait_ready()
        page = visit(cluster.url)
        expect_serving(page)
        worker_process(cluster, prefill).kill()
        expect(row(page, prefill)).to_contain_text(re.compile("prefill.*lost It exited, froze or was cut off. Left at"))
        expect(page.locator("#problems")).to_contain_text("No prefill worker is serving")

        # This balancer was given the worker's address, and so waits for it.
        later = visit(unwatched.url)
        expect(later.locator("#problems")).to_contain_text(f"The prefill worker at {prefill}: it exited")
        expect(row(later, prefill).locator(".state")).to_have_text("lost")
        assert "not reached" not in later.locator("main").inner_text()
        later.close()

    # `pdspec up` starts another, at a new address.
    expect_serving(page)
    for each in (page, visit(cluster.url)):
        expect(each.locator("#workers tr")).to_have_count(3)
        expect(row(each, prefill)).to_contain_text("It is not expected back")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_can_be_read(cluster, visit, scheme):
    page = visit(cluster.url, viewport={"width": 390, "height": 844}, is_mobile=True, color_scheme=scheme)
    prefill = cluster.workers()[0]["url"]
    cluster.ok("/admin/configure", {"url": prefill, "cordon": True})
    try:
        send(page, regex="a{200}")
        expect(page.locator("#progress")).to_contain_text("Done")
        page.fill("#prompt", "")
        send(page)
        expect(row(page, prefill).locator(".state")).to_have_text("cordoned")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        assert page.get_by_role("button", name="Send").bounding_box()["height"] >= 44
    finally:
        cluster.ok("/admin/configure", {"url": prefill, "cordon": False})


def test_role_changes_and_a_tier_that_fills_and_fails(cluster, storage, visit):
    page = visit(cluster.url, viewport={"width": 390, "height": 844}, is_mobile=True)
    url = cluster.workers()[0]["url"]
    for role in ("decode", "prefill"):
        cluster.wait_idle(30)
        cluster.ok("/admin/configure", {"url": url, "cordon": True})
        cluster.ok("/admin/configure", {"url": url, "role": role})
    moves = [f"{url} went from decode to prefill", f"{url} went from prefill to decode"]
    expect(page.locator("#changes li")).to_contain_text(moves)
    expect(page.locator("#changes li").first).to_contain_text("operator")
    expect(row(page, url)).to_contain_text(re.compile("prefill.*serving"))

    tier = page.locator("#tiers tr").filter(has=page.get_by_text(url, exact=True))
    cluster.ids(random_prompt(300))
    expect(tier).to_contain_text(re.compile(r"storage.*working.*\d [kM]B of 100 MB"))

    # The folder is set aside, and a file takes its name.
    aside = storage.rename(storage.with_name("aside"))
    storage.touch()
    try:
        cluster.ids(random_prompt(301))
        expect(tier).to_contain_text(re.compile("failing.*Not a directory"))
        expect(page.locator("#problems")).to_contain_text(f"The storage tier of {url} is failing.")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    finally:
        storage.unlink()
        aside.rename(storage)
