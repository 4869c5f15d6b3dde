"""What the status page's tests need around it: steps on the page, measures of what a person sees, and a proxy."""

import contextlib
import http.client
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
from playwright.sync_api import expect

PREFIX = "/team/llm"
NO_FIGURES = ["–"] * 5  # noqa: RUF001

# The least contrast, as WCAG defines it, of any visible text with what lies behind it.
LEAST_CONTRAST = r"""() => {
  const channels = colour => colour.match(/[\d.]+/g).map(Number);
  const linear = value => value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4;
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = element => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const contrast = element => {
    const both = [channels(getComputedStyle(element).color), behind(element)].map(luminance);
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  };
  const hasText = element => [...element.childNodes].some(node => node.nodeValue?.trim());
  const elements = [...document.querySelectorAll("main *")].filter(e => e.checkVisibility() && hasText(e));
  return Math.min(...elements.map(contrast));
}"""

# From now on, `window.announced` gains what a screen reader would be told.
LISTEN = """() => {
  window.announced = [];
  for (const region of document.querySelectorAll("[role=status], [role=alert], [aria-live], output")) {
    const observer = new MutationObserver(() => window.announced.push(region.textContent.trim()));
    observer.observe(region, { subtree: true, childList: true, characterData: true });
  }
}"""


def steer(page, **fields):
    """The models are random, so the `fields` that steer them are added to the page's request."""
    page.unroute_all()
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def send(page, **fields):
    steer(page, **fields)
    page.get_by_role("button", name="Send").click()


def start_long_response(page):
    send(page, ignore_eos=True)
    expect(page.locator("#progress")).to_have_text("Responding…")


def row(page, url):
    return page.locator("#workers tr").filter(has=page.get_by_text(url, exact=True))


def expect_serving(page):
    expect(page.locator("#state")).to_have_text("Serving")
    expect(page.locator("#live")).to_contain_text("(0)")
    expect(page.locator("#last-answer")).to_be_hidden()


def expect_down(page, state, detail):
    expect(page.locator("#detail")).to_contain_text(detail)
    expect(page.locator("#state")).to_have_text(state)
    expect(page).to_have_title(f"{state} · pdspec")
    expect(page.locator("#tiles dd")).to_have_text(NO_FIGURES)
    expect(page.locator("#workers .state")).to_have_text(["unknown"] * 2)
    expect(page.locator("#workers .bar")).to_have_count(0)
    expect(page.locator("#last-answer")).to_be_visible()


def worker_process(cluster, url):
    port = int(url.rpartition(":")[2])
    return next(
        child
        for child in cluster.family()[1:]
        if any(c.laddr.port == port and c.status == psutil.CONN_LISTEN for c in child.net_connections())
    )


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Proxy(ThreadingHTTPServer):
    """Serves a local server under PREFIX, and nothing elsewhere."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port = port
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.own_answer = None  # a status, a content type and a body, given in the server's place
        self.most_stream_lines = None  # after which it ends a stream as if that were complete
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with contextlib.suppress(ConnectionError):  # the browser may leave at any moment
            if not self.path.startswith(PREFIX):
                self.send_error(404)
            elif answer := self.server.own_answer:
                status, content_type, text = answer
                self._begin(status, [("content-type", content_type)])
                self.wfile.write(text.encode())
            else:
                self._relay(body)

    do_POST = do_GET

    def log_message(self, *args):
        pass

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _relay(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.request(self.command, self.path.removeprefix(PREFIX) or "/", body, dict(self.headers))
            response = upstream.getresponse()
            self._begin(response.status, [pair for pair in response.getheaders() if pair[0] != "transfer-encoding"])
            for number, line in enumerate(response):
                if self.command == "POST" and number == self.server.most_stream_lines:
                    return
                self.wfile.write(line)
