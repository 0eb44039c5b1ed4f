"""Prometheus metrics. The engine's statistics are read at scrape time, so they add no work to a step."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

LATENCY_BUCKETS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.registry = CollectorRegistry()  # not the global one, since a process may run several servers
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._request_counter = Counter(
            "tokenglass_requests", "Requests completed", ["route", "status"], registry=self.registry
        )
        self._latency_histogram = Histogram(
            "tokenglass_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._request_counter.labels(route, status).inc()
        self._latency_histogram.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield GaugeMetricFamily("tokenglass_running", "Running sequences", stats.running)
        yield GaugeMetricFamily("tokenglass_waiting", "Waiting sequences", stats.waiting)
        yield GaugeMetricFamily("tokenglass_blocks", "Blocks in the KV cache", stats.blocks)
        yield GaugeMetricFamily(
            "tokenglass_free_blocks", "Blocks that no sequence references", stats.free_blocks
        )
        yield CounterMetricFamily("tokenglass_prompt_tokens", "Prompt tokens received", stats.prompt_tokens)
        yield CounterMetricFamily(
            "tokenglass_cached_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens
        )
        yield CounterMetricFamily("tokenglass_generated_tokens", "Tokens generated", stats.generated_tokens)
        yield CounterMetricFamily(
            "tokenglass_forced_tokens", "Tokens that a grammar appended without sampling", stats.forced_tokens
        )
        yield CounterMetricFamily("tokenglass_preemptions", "Sequence preemptions", stats.preemptions)
        yield CounterMetricFamily("tokenglass_steps", "Forward passes", stats.steps)
