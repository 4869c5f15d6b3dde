"""What clients experience, in Prometheus form."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pdspec.balancer.request_state import Stage
from pdspec.core.worker import DECODE, PREFILL

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 600)


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"pdspec_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"pdspec_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"pdspec_{name}", meaning, labels, registry=registry)

        self.responses = counter("http_responses", "HTTP responses, counted as they begin", "route", "status")
        # The released names call one choice of a request an answer.
        self.choices = counter("answers", "Choices that have ended", "outcome")
        self.output_tokens = counter("output_tokens", "Tokens of choices that have ended")
        self.placements = counter("placements", "Attempts, by how their prompt was computed", "route")
        self.failovers = counter("failovers", "Choices that moved on from a lost worker", "stage")
        self.role_moves = counter("role_moves", "Moves that --auto-balance has made here, by the new role", "role")
        self.time_to_first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self.time_per_token = histogram("time_per_token", "A choice's mean time for each token after its first")
        self.latency = histogram("answer", "From a request's arrival to its last token")
        self.stages = histogram("stage", "A choice's time in each stage", "stage")
        self.waiting = gauge("waiting_answers", "Choices with no token yet")
        self.workers = gauge("workers", "Workers that take requests", "role")
        # A gateway needs one total of each. The names are vLLM's.
        self.queued = gauge("num_requests_waiting", "This server's choices that have no token yet")
        self.running = gauge("num_requests_running", "This server's choices that have a token, and have not ended")
        self.kv_use = gauge("kv_cache_usage_perc", "The share of the decode workers' KV pages that are held, up to 1")

        # So that rates start from zero.
        for reason in ("stop", "length", "abort", "error", "rejected"):
            self.choices.labels(reason)
        for stage in Stage:
            self.failovers.labels(stage)
        for role in (PREFILL, DECODE):
            self.role_moves.labels(role)
