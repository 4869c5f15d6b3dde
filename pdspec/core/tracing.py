"""OpenTelemetry spans. They cost nothing, and need nothing installed, until `export_to` is called."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from pdspec.core.errors import ConfigError


class Span(NamedTuple):
    traceparent: str  # makes another span, in any process, its child
    end: Callable[[], None]


_OFF = Span("", lambda: None)
_tracer: Any = None


def require_exporter() -> None:
    try:
        importlib.import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")
        importlib.import_module("opentelemetry.sdk.trace")
    except ImportError:
        raise ConfigError("--otlp-traces-endpoint needs an extra: pip install 'pdspec[tracing]'") from None


def export_to(endpoint: str, service: str) -> None:
    global _tracer
    require_exporter()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    exporter = OTLPSpanExporter(endpoint)
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
    _tracer = provider.get_tracer("pdspec")


def start(name: str, parent: str, request_id: str) -> Span:
    if not _tracer:
        return _OFF
    from opentelemetry import propagate, trace

    context = propagate.extract({"traceparent": parent})
    span = _tracer.start_span(name, context, attributes={"request.id": request_id})
    headers: dict[str, str] = {}
    propagate.inject(headers, trace.set_span_in_context(span))
    return Span(headers.get("traceparent", ""), span.end)
