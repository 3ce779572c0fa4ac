"""Each model's queue, workers, tokens and caches, read from the catalog at each scrape."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from handrail.core import usage
from handrail.core.model import Activity, Catalog

_LABELS = ("model", "version")
_Activities = Mapping[tuple[str, str], Activity]  # by the values of the labels

# By the key of the figure: the metric's name and its description. A model without the figure has no series.
_GAUGES = {
    "waiting": ("requests_waiting", "Requests waiting for a worker."),
    "running": ("requests_running", "Requests that a worker has."),
    usage.WAITING_SEQUENCES: ("sequences_waiting", "Generations that wait for room in the engine."),
    usage.MEMORY_BYTES: ("model_memory_bytes", "Memory that the model's processes hold; 0 while it is idle."),
    usage.KV_BLOCKS: ("kv_cache_blocks", "Blocks in the KV cache."),
    usage.KV_BLOCKS_USED: ("kv_cache_blocks_used", "Blocks that open generations hold."),
}
_COUNTERS = {
    "restarts": ("worker_restarts", "Workers that died, or were killed for a timeout."),
    usage.LOADS: ("model_loads", "Times that the model was loaded, at its start or on demand."),
    "timeouts": ("timeouts", "Requests that ran past --timeout."),
    usage.PROMPT_TOKENS: ("prompt_tokens", "Tokens in the prompts of finished generations."),
    usage.CACHED_TOKENS: ("cached_prompt_tokens", "Those of them that were found in the KV cache."),
    usage.GENERATED_TOKENS: ("generated_tokens", "Tokens in the replies of finished generations."),
    usage.VISION_LOOKUPS: ("vision_cache_lookups", "Images and videos in prompts."),
    usage.VISION_HITS: ("vision_cache_hits", "Those of them that were already encoded."),
    usage.DRAFTED_TOKENS: ("drafted_tokens", "Tokens that speculative decoding guessed."),
    usage.ACCEPTED_TOKENS: ("accepted_draft_tokens", "Those of them that were right."),
}


class ModelMetrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        activities = {(model.info.name, str(model.info.version)): model.activity for model in self._catalog}
        families = [*_plain_families(activities), _queue_times(activities), _first_tokens(activities)]
        return (family for family in families if family.samples)


def _plain_families(activities: _Activities) -> Iterator[Metric]:
    figures = {labels: _figures(activity) for labels, activity in activities.items()}
    for key, (name, description) in (_GAUGES | _COUNTERS).items():
        kind = GaugeMetricFamily if key in _GAUGES else CounterMetricFamily
        family = kind(f"handrail_{name}", description, labels=_LABELS)
        for labels, values in figures.items():
            if key in values:
                family.add_metric(labels, values[key])
        yield family


def _figures(activity: Activity) -> dict[str, float]:
    return {
        "waiting": activity.waiting,
        "running": activity.running,
        "restarts": activity.restarts,
        "timeouts": activity.timeouts,
        **activity.usage,
    }


def _queue_times(activities: _Activities) -> Metric:
    description = "Time from arrival until a worker took the request."
    family = SummaryMetricFamily("handrail_queue_duration_seconds", description, labels=_LABELS)
    for labels, activity in activities.items():
        family.add_metric(labels, activity.begun, activity.waited_s)
    return family


def _first_tokens(activities: _Activities) -> Metric:
    description = "Time from a generation's arrival to its first output."
    family = HistogramMetricFamily("handrail_time_to_first_token_seconds", description, labels=_LABELS)
    bounds = [*map(str, usage.FIRST_TOKEN_BOUNDS_S), "+Inf"]
    for labels, activity in activities.items():
        if usage.FIRST_TOKEN_S in (values := activity.usage):
            totals = accumulate(values[bucket] for bucket in usage.FIRST_TOKEN_BUCKETS)
            family.add_metric(labels, [*zip(bounds, totals, strict=True)], values[usage.FIRST_TOKEN_S])
    return family
