"""A plain HTTP client for a server under test."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit


def wait_until(condition, seconds=30, interval=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
    return result


def random_prompt(length, seed=0):
    generator = random.Random(f"{length} {seed}")
    return [generator.randrange(256) for _ in range(length)]


class Client:
    def __init__(self, url, key=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def send(self, path, body=None):
        """Sends a request, and returns its connection without waiting for the response."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, self.headers)
        return connection

    def call(self, path, body=None):
        connection = self.send(path, body)
        try:
            response = connection.getresponse()
            raw = response.read()
        finally:
            connection.close()
        if "json" in response.getheader("content-type", ""):
            return response.status, json.loads(raw)
        return response.status, raw.decode()

    def ok(self, path, body=None):
        status, response = self.call(path, body)
        assert status == 200, response
        return response

    def stream(self, path, body):
        connection = self.send(path, body | {"stream": True})
        try:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            for line in response:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])
            raise AssertionError("the stream ended without [DONE]")
        finally:
            connection.close()

    def alive(self):
        return self.ready("/health")

    def ready(self, probe="/ready"):
        try:
            return self.call(probe)[0] == 200
        except OSError:
            return False

    def generate(self, prompt, tokens=24, **sampling):
        return self.ok("/generate", generate_body(prompt, tokens, **sampling))

    def ids(self, prompt, tokens=24, **sampling):
        return self.generate(prompt, tokens, **sampling)["output_ids"]

    def steps(self, prompt, tokens=24, **sampling):
        return self.generate(prompt, tokens, **sampling)["meta_info"]["spec_verify_ct"]

    def all_at_once(self, bodies):
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: self.ok("/generate", body), bodies))

    def workers(self):
        info = self.ok("/server_info")
        return info["prefill"] + info["decode"] if "prefill" in info else [info]

    def total(self, counter):
        return sum(worker[counter] for worker in self.workers())

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        # A bare GPU host lacks this package.
        from prometheus_client.parser import text_string_to_metric_families

        total = 0
        for metric in text_string_to_metric_families(self.ok("/metrics")):
            for sample in metric.samples:
                if sample.name == f"pdspec_{name}" and labels.items() <= sample.labels.items():
                    total += sample.value
        return total

    def wait_idle(self, seconds=5):
        def idle():
            workers = self.workers()
            for pages in (worker["kv_pages"] for worker in workers):
                assert pages["free"] + pages["cached"] + pages["held"] == pages["total"]
            return not any(w["kv_pages"]["held"] or w["running_requests"] or w["queued_requests"] for w in workers)

        wait_until(idle, seconds)


def generate_body(prompt, tokens=24, **sampling):
    params = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | sampling
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    field = "text" if is_text else "input_ids"
    return {field: prompt, "sampling_params": params}
