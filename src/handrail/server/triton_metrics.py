"""Triton's metrics and those that its models define, read from the repository at each scrape.

The text is written here because prometheus-client adds `_total` to a counter's name, which would leave
every dashboard made for Triton empty.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from handrail.core.custom_metrics import SeriesState
from handrail.core.repository import Repository, TensorModel
from handrail.core.statistics import FailureReason
from handrail.core.upstream import MetricKind
from handrail.protocols.http import printable

_DESCRIPTION_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_WORDS = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


@dataclass(frozen=True, slots=True)
class _Sample:
    family: str
    description: str
    kind: MetricKind
    labels: Mapping[str, str]
    value: float
    suffix: str = ""  # of a histogram's parts


def render_triton_metrics(repository: Repository) -> bytes:
    samples = [sample for model in repository for sample in _model_samples(model)]
    samples += [sample for state in repository.custom_metrics for sample in _custom_samples(state)]
    families: dict[str, list[str]] = {}  # the format wants each family's lines together
    for sample in samples:
        if sample.family not in families:
            families[sample.family] = [
                f"# HELP {sample.family} {sample.description.translate(_DESCRIPTION_ESCAPES)}\n",
                f"# TYPE {sample.family} {sample.kind.value}\n",
            ]
        families[sample.family].append(_line(sample))
    return printable("".join(line for lines in families.values() for line in lines)).encode()


def _model_samples(model: TensorModel) -> Iterator[_Sample]:
    labels = {"model": model.info.name, "version": str(model.info.version)}
    counted = model.statistics

    def counter(name: str, description: str, value: int, **extra: str) -> _Sample:
        return _Sample(f"nv_inference_{name}", description, MetricKind.COUNTER, labels | extra, value)

    yield counter("request_success", "Requests that succeeded.", counted.success.count)
    for reason in FailureReason:
        yield counter(
            "request_failure", "Requests that failed.", counted.failures[reason], reason=reason.value
        )
    yield counter("count", "Rows in the requests that succeeded.", counted.inference_count)
    yield counter("exec_count", "Batches executed.", counted.execution_count)
    yield counter(
        "request_duration_us", "Time from arrival to the last response.", counted.success.ns // 1000
    )
    yield counter("queue_duration_us", "Time spent in the queue.", counted.queue.ns // 1000)
    yield counter("compute_input_duration_us", "Always 0: compute_infer includes it.", 0)
    yield counter("compute_infer_duration_us", "Time spent with a worker.", counted.compute.ns // 1000)
    yield counter("compute_output_duration_us", "Always 0: compute_infer includes it.", 0)
    description, waiting = "Requests waiting for a worker.", model.activity.waiting
    yield _Sample("nv_inference_pending_request_count", description, MetricKind.GAUGE, labels, waiting)


def _custom_samples(state: SeriesState) -> Iterator[_Sample]:
    series = state.series

    def sample(value: float, suffix: str = "", **extra: str) -> _Sample:
        return _Sample(series.family, series.description, series.kind, series.labels | extra, value, suffix)

    if series.kind is not MetricKind.HISTOGRAM:
        yield sample(state.value)
        return
    yield sample(sum(state.bucket_counts), "_count")
    yield sample(state.value, "_sum")
    for bound, count in zip((*series.buckets, math.inf), accumulate(state.bucket_counts), strict=True):
        yield sample(count, "_bucket", le=_number(bound))


def _line(sample: _Sample) -> str:
    names = sorted(sample.labels, key=lambda name: (name == "le", name))
    labels = ",".join(f'{name}="{sample.labels[name].translate(_LABEL_ESCAPES)}"' for name in names)
    return f"{sample.family}{sample.suffix}{f'{{{labels}}}' if labels else ''} {_number(sample.value)}\n"


def _number(value: float) -> str:
    """A whole number has no ".0", as in Triton: queries compare a bucket's bound as text."""
    text = repr(value).removesuffix(".0")
    return _WORDS.get(text, text)
