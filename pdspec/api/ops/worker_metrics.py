"""Workers' statistics, in Prometheus form."""

from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pdspec.balancer.worker_client import Link
from pdspec.core.worker import STEP_SECONDS, WorkerStats

_GAUGES = {
    "free_pages": "KV pages that hold nothing",
    "cached_pages": "KV pages kept for the prefix cache",
    "held_pages": "KV pages held by requests, leases or transfers",
    "stalled_pages": "KV pages held by reads that their requests have given up on",
    "running_requests": "Requests that have a seat",
    "queued_requests": "Requests that wait for a seat or for pages",
    "queued_tokens": "Prompt tokens not yet computed",
    "draft_depth": "The depth that the budget last chose",
    "guesses_per_request": "The guesses that the budget last chose, for each request",
    "cost_error": "The cost model's recent mean error, as a share of a step's time",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts computed here, cached ones included",
    "cached_tokens": "Those of them found in the prefix cache",
    "decode_steps": "One for each request in each step after its first token",
    "decode_tokens": "Tokens that those steps gave",
    "verified_guesses": "Guesses that those steps verified",
    "preemptions": "Requests that gave up their pages, to be computed again",
    "recomputed_tokens": "Tokens computed again after a pre-emption",
    "handoff_bytes": "Bytes read from prefill workers",
    "handoff_seconds": "Time spent reading them",
    "handoff_failures": "Hand-overs whose prompt was computed again here",
}
_ACCEPTANCE = {
    "reached": "Steps that verified a guess at this depth, with all before it accepted",
    "accepted": "Those in which it was accepted",
}
_LABELS = ["role", "worker"]


@dataclass(eq=False)
class WorkerMetrics:
    workers: list[tuple[Link, WorkerStats]]

    def collect(self) -> list[Metric]:
        gauges = {name: GaugeMetricFamily(f"pdspec_{name}", text, labels=_LABELS) for name, text in _GAUGES.items()}
        counters = {
            name: CounterMetricFamily(f"pdspec_{name}", text, labels=_LABELS) for name, text in _COUNTERS.items()
        }
        acceptance = {
            name: CounterMetricFamily(f"pdspec_guesses_{name}", text, labels=[*_LABELS, "drafter", "depth"])
            for name, text in _ACCEPTANCE.items()
        }
        use = GaugeMetricFamily("pdspec_kv_use", "The share of KV pages that are held", labels=_LABELS)
        steps = HistogramMetricFamily("pdspec_step_seconds", "The time of the engine's steps", labels=_LABELS)
        fallbacks = GaugeMetricFamily(
            "pdspec_kernel_fallbacks", "Operations that failed the launch check, and use a slower path", labels=_LABELS
        )
        for link, stats in self.workers:
            labels = [link.info.role, link.url]
            for name in _GAUGES:
                gauges[name].add_metric(labels, getattr(stats, name))
            for name in _COUNTERS:
                counters[name].add_metric(labels, getattr(stats, name))
            for name, family in acceptance.items():
                for entry in stats.acceptance:
                    family.add_metric([*labels, entry.drafter, str(entry.depth)], getattr(entry, name))
            use.add_metric(labels, stats.held_pages / (stats.free_pages + stats.cached_pages + stats.held_pages))
            fallbacks.add_metric(labels, len(stats.kernel_fallbacks))
            bounds = [*map(str, STEP_SECONDS), "+Inf"]
            steps.add_metric(labels, list(zip(bounds, accumulate(stats.step_counts), strict=True)), stats.step_seconds)
        return [*gauges.values(), *counters.values(), *acceptance.values(), use, steps, fallbacks]
