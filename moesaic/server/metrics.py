"""Prometheus metrics and the status line."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from moesaic.protocol.requests import GroupLoad, Status

_SECONDS = (
    *(0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 1280.0),
)

# Each has its series from the start, so that a rate sees its first rejection.
REJECTION_CAUSES = (
    *("invalid_request", "unsupported_parameter", "context_length_exceeded", "grammar", "too_large", "timeout"),
    *("malformed_http", "invalid_api_key", "forbidden", "not_found", "model_not_found"),
    *("overloaded", "unavailable", "internal_error"),
)
_TOKENS = tuple(float(step * 10**power) for power in range(7) for step in (1, 2, 5))[:-1]

# Our name, then what vLLM and SGLang call the same thing.
_PEER_NAMES = (
    ("running_requests", "num_requests_running", "num_running_reqs"),
    ("waiting_requests", "num_requests_waiting", "num_queue_reqs"),
    ("cache_usage", "kv_cache_usage_perc", "token_usage"),
    ("cache_usage", "gpu_cache_usage_perc", None),
    ("cache_used_tokens", None, "num_used_tokens"),
    ("cache_capacity_tokens", None, "max_total_num_tokens"),
    ("prefix_hit_rate", None, "cache_hit_rate"),
    ("prompt_tokens", "prompt_tokens", "prompt_tokens"),
    ("prompt_tokens", "prefix_cache_queries", None),
    ("cached_tokens", "prefix_cache_hits", "cached_tokens"),
    ("generated_tokens", "generation_tokens", "generation_tokens"),
    ("preemptions", "num_preemptions", None),
    ("speculative_drafted_tokens", "spec_decode_num_draft_tokens", None),
    ("speculative_accepted_tokens", "spec_decode_num_accepted_tokens", None),
    ("requests_finished", "request_success", "num_requests"),
    ("time_to_first_token_seconds", "time_to_first_token_seconds", "time_to_first_token_seconds"),
    ("inter_token_latency_seconds", "inter_token_latency_seconds", "inter_token_latency_seconds"),
    ("request_latency_seconds", "e2e_request_latency_seconds", "e2e_request_latency_seconds"),
    ("request_queue_time_seconds", "request_queue_time_seconds", "queue_time_seconds"),
    ("request_prefill_time_seconds", "request_prefill_time_seconds", None),
    ("request_prompt_tokens", "request_prompt_tokens", "prompt_tokens_histogram"),
    ("request_generated_tokens", "request_generation_tokens", "generation_tokens_histogram"),
)


class Histogram:
    """prometheus_client's takes a lock and walks its buckets, which would double the cost of a token."""

    def __init__(self, bounds: tuple[float, ...] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += count
        self.total += value * count


class RequestStats:
    def __init__(self) -> None:
        self.first_token = Histogram()
        self.inter_token = Histogram()
        self.end_to_end = Histogram()
        self.queue = Histogram()
        self.prefill = Histogram()
        self.prompt_tokens = Histogram(_TOKENS)
        self.output_tokens = Histogram(_TOKENS)
        self.rejected = Counter(dict.fromkeys(REJECTION_CAUSES, 0))
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)


def cache_usage(status: Status, load: GroupLoad) -> float:
    return load.used_pages / status.capacity.pages if status.capacity else 0.0


def _hit_rate(prompt_tokens: float, cached_tokens: float) -> float:
    return cached_tokens / prompt_tokens if prompt_tokens else 0.0


class Snapshot:
    """A Prometheus collector for one scrape. `names` adds the series under "vllm" or "sglang" names."""

    def __init__(self, status: Status, ready: bool, stats: RequestStats, model: str, names: str) -> None:
        self._status, self._ready, self._stats, self._model, self._names = status, ready, stats, model, names

    def collect(self) -> Iterator[Metric]:
        ours = {metric.name: metric for metric in self._measure()}
        for name, metric in ours.items():
            yield self._renamed(metric, f"moesaic_{name}", "dp_rank")
        for name, vllm, sglang in _PEER_NAMES:
            theirs, group_label = {"vllm": (vllm, "engine"), "sglang": (sglang, "dp_rank")}.get(self._names, (None, ""))
            if theirs is not None and name in ours:
                yield self._renamed(ours[name], f"{self._names}:{theirs}", group_label)

    def _renamed(self, metric: Metric, name: str, group_label: str) -> Metric:
        renamed = Metric(name, metric.documentation, metric.type)
        # Peers' dashboards select by model. Ours leave that to the scrape target's labels.
        common = {"model_name": self._model} if ":" in name else {}
        for sample in metric.samples:
            labels = {group_label if key == "dp_rank" else key: value for key, value in sample.labels.items()}
            renamed.add_sample(name + sample.name.removeprefix(metric.name), common | labels, sample.value)
        return renamed

    def _measure(self) -> Iterator[Metric]:
        status, stats = self._status, self._stats
        page_size, pages = (status.capacity.page_size, status.capacity.pages) if status.capacity else (0, 0)
        yield GaugeMetricFamily("ready", "1 while requests can be served.", int(self._ready))
        for name, meaning, measure in (
            ("running_requests", "Requests being computed.", lambda load: load.running),
            ("waiting_requests", "Requests in the queue.", lambda load: load.waiting),
            ("cache_usage", "Share of the cache held by running requests.", lambda load: cache_usage(status, load)),
            ("cache_used_tokens", "Cache held by running requests.", lambda load: load.used_pages * page_size),
            ("cache_prefix_tokens", "Cache held only for reuse.", lambda load: load.cached_pages * page_size),
            ("cache_capacity_tokens", "Size of the cache.", lambda load: pages * page_size),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=["dp_rank"])
            for load in status.loads:
                gauge.add_metric([str(load.dp_rank)], measure(load))
            yield gauge
        for name, total in status.counters.items():
            yield CounterMetricFamily(name, f"Total {name.replace('_', ' ')}.", total)
        for name, value in status.gauges.items():
            yield GaugeMetricFamily(name, f"The {name.replace('_', ' ')}.", value)
        hit_rate = _hit_rate(status.counters.get("prompt_tokens", 0), status.counters.get("cached_tokens", 0))
        yield GaugeMetricFamily("prefix_hit_rate", "Share of all prompt tokens found in the cache.", hit_rate)
        finished = CounterMetricFamily("requests_finished", "Requests by how they ended.", labels=["finished_reason"])
        for reason, count in stats.finished.items():
            finished.add_metric([reason], count)
        yield finished
        rejected = CounterMetricFamily("rejected_requests", "HTTP requests that ended in an error.", labels=["cause"])
        for cause, count in stats.rejected.items():
            rejected.add_metric([cause], count)
        yield rejected
        for name, meaning, histogram in (
            ("time_to_first_token_seconds", "From a request's arrival to its first token.", stats.first_token),
            ("inter_token_latency_seconds", "Between one request's tokens.", stats.inter_token),
            ("request_latency_seconds", "From a request's arrival to its last token.", stats.end_to_end),
            ("request_queue_time_seconds", "From reaching the scheduler to the first step.", stats.queue),
            ("request_prefill_time_seconds", "From the first step to the first token.", stats.prefill),
            ("request_prompt_tokens", "The prompts of finished requests.", stats.prompt_tokens),
            ("request_generated_tokens", "The outputs of finished requests.", stats.output_tokens),
        ):
            buckets = zip([*map(str, histogram.bounds), "+Inf"], itertools.accumulate(histogram.counts), strict=True)
            yield HistogramMetricFamily(name, meaning, list(buckets), histogram.total)


def status_line(before: Status, after: Status, seconds: float) -> str | None:
    """What happened between two statuses, or None if the engine was idle."""
    prompt, cached, generated, preempted = (
        after.counters.get(name, 0) - before.counters.get(name, 0)
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions")
    )
    running, waiting = sum(load.running for load in after.loads), sum(load.waiting for load in after.loads)
    if not (prompt or generated or running or waiting):
        return None
    fullest = max((cache_usage(after, load) for load in after.loads), default=0.0)
    return (
        f"{running} running, {waiting} waiting | prompt {prompt / seconds:,.0f} tokens/s, "
        f"{_hit_rate(prompt, cached):.0%} cached | output {generated / seconds:,.1f} tokens/s | "
        f"cache {fullest:.0%} full" + (f" | {preempted} preempted" if preempted else "")
    )
