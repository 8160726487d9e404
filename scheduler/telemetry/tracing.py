"""OpenTelemetry spans, one for each request. It needs the [otel] extra."""

from typing import Any

from headrace.core.errors import SetupError


class Tracing:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise SetupError(
                "otlp_endpoint needs the [otel] extra; run pip install '.[otel]'"
            ) from None
        self._propagate, self._trace = propagate, trace
        self._provider = TracerProvider(resource=Resource.create({"service.name": "headrace"}))
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("headrace")

    def start(self, model: str, traceparent: str | None, attributes: dict[str, str]) -> Any:
        parent = self._propagate.extract({"traceparent": traceparent} if traceparent else {})
        return self._tracer.start_span(
            f"infer {model}", parent, self._trace.SpanKind.SERVER, attributes
        )

    def end(self, span: Any, code: str) -> None:
        span.set_attribute("headrace.code", code)
        if code != "OK":
            span.set_status(self._trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
