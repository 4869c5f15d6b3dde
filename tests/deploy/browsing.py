"""What the status page's tests need around it: a proxy, and measures of what a person sees."""

import contextlib
import http.client
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/team/llm"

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
