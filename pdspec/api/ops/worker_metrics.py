"""Workers' statistics, in Prometheus form."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.worker import STEP_SECONDS, WorkerStats

_GAUGES = {
    "free_pages": "KV pages that hold nothing",
    "cached_pages": "KV pages kept for the prefix cache",
    "held_pages": "KV pages held by requests, leases or transfers",
    "stalled_pages": "KV pages held by reads that their requests have given up on",
    "running_requests": "Requests in the running batch",
    "queued_requests": "Requests that wait for room in the batch or for pages",
    "queued_tokens": "Prompt tokens not yet computed",
    "draft_depth": "The depth that the budget last chose",
    "guesses_per_request": "The draft tokens that the budget last chose, for each request",
    "cost_error": "The cost model's recent mean error, as a share of a step's time",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts computed here, cached ones included",
    "cached_tokens": "Those of them found in the prefix cache",
    "decode_steps": "One for each request in each step after its first token",
    "decode_tokens": "Tokens that those steps gave",
    "verified_guesses": "Draft tokens that those steps verified",
    "preemptions": "Requests that gave up their pages, to be computed again",
    "recomputed_tokens": "Tokens computed again after a pre-emption",
    "handoff_bytes": "Bytes read from prefill workers",
    "handoff_seconds": "Time spent reading them",
    "handoff_failures": "KV transfers whose prompt was computed again here",
    "encoded_images": "Images that the vision tower has encoded",
    "encode_seconds": "Time spent encoding them",
}
_ACCEPTANCE = {
    "reached": "Steps that verified a draft token at this depth, with all before it accepted",
    "accepted": "Those in which it was accepted",
}
_TIER_GAUGES = {
    "used_bytes": "Bytes that a cache tier holds; workers that share a folder each count all of it",
    "capacity_bytes": "Its bound",
    "problem": "1 while it is full, slow, damaged or failing",
}
_TIER_COUNTERS = {
    "read_tokens": "Tokens whose pages were read back from a cache tier",
    "written_bytes": "Bytes written to it",
    "damaged_entries": "Entries that failed their checksum, and were removed",
}
_LABELS = ["role", "worker"]


def kv_use(workers: list[WorkerStats]) -> float:
    held = sum(stats.held_pages for stats in workers)
    available = sum(stats.free_pages + stats.cached_pages for stats in workers)
    return held / (held + available)


@dataclass(eq=False)
class WorkerMetrics:
    workers: list[tuple[WorkerClient, WorkerStats]]

    def collect(self) -> list[Metric]:
        return [
            *(self._gauge(name, meaning) for name, meaning in _GAUGES.items()),
            *(self._counter(name, meaning) for name, meaning in _COUNTERS.items()),
            *(self._acceptance(name, meaning) for name, meaning in _ACCEPTANCE.items()),
            *(self._tier(GaugeMetricFamily, name, meaning) for name, meaning in _TIER_GAUGES.items()),
            *(self._tier(CounterMetricFamily, name, meaning) for name, meaning in _TIER_COUNTERS.items()),
            self._kv_use(),
            self._step_seconds(),
            self._kernel_fallbacks(),
            self._expert_imbalance(),
        ]

    def _labelled(self) -> Iterator[tuple[list[str], WorkerStats]]:
        for client, stats in self.workers:
            yield [client.info.role, client.url], stats

    def _gauge(self, name: str, meaning: str) -> Metric:
        metric = GaugeMetricFamily(f"pdspec_{name}", meaning, labels=_LABELS)
        for labels, stats in self._labelled():
            metric.add_metric(labels, getattr(stats, name))
        return metric

    def _counter(self, name: str, meaning: str) -> Metric:
        metric = CounterMetricFamily(f"pdspec_{name}", meaning, labels=_LABELS)
        for labels, stats in self._labelled():
            metric.add_metric(labels, getattr(stats, name))
        return metric

    def _acceptance(self, name: str, meaning: str) -> Metric:
        label_names = [*_LABELS, "drafter", "depth"]
        metric = CounterMetricFamily(f"pdspec_guesses_{name}", meaning, labels=label_names)
        for labels, stats in self._labelled():
            for entry in stats.acceptance:
                metric.add_metric([*labels, entry.drafter, str(entry.depth)], getattr(entry, name))
        return metric

    def _tier(self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str) -> Metric:
        metric = kind(f"pdspec_tier_{name}", meaning, labels=[*_LABELS, "tier"])
        for labels, stats in self._labelled():
            for tier in stats.tiers:
                value = bool(tier.problem) if name == "problem" else getattr(tier, name)
                metric.add_metric([*labels, tier.name], value)
        return metric

    def _kv_use(self) -> Metric:
        meaning = "The share of KV pages that are held"
        metric = GaugeMetricFamily("pdspec_kv_use", meaning, labels=_LABELS)
        for labels, stats in self._labelled():
            metric.add_metric(labels, kv_use([stats]))
        return metric

    def _step_seconds(self) -> Metric:
        meaning = "The time of the engine's steps"
        metric = HistogramMetricFamily("pdspec_step_seconds", meaning, labels=_LABELS)
        bounds = [*map(str, STEP_SECONDS), "+Inf"]
        for labels, stats in self._labelled():
            buckets = list(zip(bounds, accumulate(stats.step_counts), strict=True))
            metric.add_metric(labels, buckets, stats.step_seconds)
        return metric

    def _kernel_fallbacks(self) -> Metric:
        meaning = "Operations that failed the launch check, and use a slower path"
        metric = GaugeMetricFamily("pdspec_kernel_fallbacks", meaning, labels=_LABELS)
        for labels, stats in self._labelled():
            metric.add_metric(labels, len(stats.kernel_fallbacks))
        return metric

    def _expert_imbalance(self) -> Metric:
        meaning = "The recent tokens of a layer's busiest expert, over those of its mean expert"
        metric = GaugeMetricFamily("pdspec_expert_imbalance", meaning, labels=[*_LABELS, "layer"])
        for labels, stats in self._labelled():
            for layer, imbalance in enumerate(stats.expert_imbalance):
                if imbalance:
                    metric.add_metric([*labels, str(layer)], imbalance)
        return metric
