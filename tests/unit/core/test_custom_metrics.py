import math
from dataclasses import replace

import pytest

from handrail.core.custom_metrics import MAX_SERIES, CustomMetrics
from handrail.core.errors import HandrailError
from handrail.core.upstream import ChangeSeries, MetricKind, Series

SIZES = Series("sizes", "", MetricKind.HISTOGRAM, {"side": "in"}, (1.0, 2.0))
CALLS = Series("vllm:calls", "", MetricKind.COUNTER, {})


def test_a_bound_belongs_to_its_own_bucket():
    metrics = CustomMetrics()
    for amount in (1, 1.5, 2, 9):
        metrics.change(ChangeSeries(SIZES, amount))
    assert [(state.bucket_counts, state.value) for state in metrics] == [([1, 2, 1], 13.5)]


def test_an_empty_label_is_no_label():
    metrics = CustomMetrics()
    assert metrics.declare(CALLS) is metrics.declare(replace(CALLS, labels={"user": ""}))


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        (replace(CALLS, family="calls\n"), "must match"),
        (replace(CALLS, family="nv_inference_count"), "the server's own"),
        (replace(CALLS, family="handrail_calls"), "the server's own"),
        (replace(CALLS, family="inf_queue_size"), "the server's own"),
        (replace(CALLS, family="sizes_sum"), "clashes with the metric 'sizes'"),
        (replace(CALLS, family="sizes"), "already a histogram"),
        (replace(CALLS, family="sizes", labels=SIZES.labels), "already a histogram"),
        (replace(CALLS, description="\ud800"), "not valid Unicode"),
        (replace(CALLS, labels={"a": "\ud800"}), "not valid Unicode"),
        (replace(CALLS, labels={"a-b": "c"}), "label 'a-b'"),
        (replace(CALLS, labels={"__name__": "c"}), "label '__name__'"),
        (replace(SIZES, labels={"le": "1"}), "label 'le'"),
        (replace(SIZES, buckets=(1.0,)), r"buckets \[1.0, 2.0\]"),
        (replace(SIZES, labels={}, buckets=(1.0, 1.0)), "ascending"),
        (replace(SIZES, labels={}, buckets=(math.nan,)), "ascending"),
    ],
)
def test_what_would_spoil_the_page_is_refused(series, cause):
    metrics = CustomMetrics()
    metrics.declare(SIZES)
    with pytest.raises(HandrailError, match=cause):
        metrics.declare(series)
    assert [state.series for state in metrics] == [SIZES]


def test_the_number_of_series_is_bounded_and_the_known_ones_go_on():
    metrics = CustomMetrics()
    for number in range(MAX_SERIES):
        metrics.declare(replace(CALLS, labels={"user": str(number)}))
    with pytest.raises(HandrailError, match="fewer label values"):
        metrics.declare(CALLS)
    metrics.change(ChangeSeries(replace(CALLS, labels={"user": "0"}), 2))
    assert next(iter(metrics)).value == 2
