import math

import pytest

from triton_python_backend_utils import MetricFamily, TritonModelException

COUNTER = MetricFamily("calls", "", MetricFamily.COUNTER)
HISTOGRAM = MetricFamily("sizes", "", MetricFamily.HISTOGRAM)


def test_values_are_shared_by_labels_within_a_family():
    family = MetricFamily("depth", "", MetricFamily.GAUGE)
    family.Metric({"queue": "a"}).set(5)
    family.Metric({"queue": "a"}).increment(-2)
    assert (family.Metric({"queue": "a"}).value(), family.Metric({"queue": "b"}).value()) == (3, 0)
    next_tests_family = MetricFamily("depth", "", MetricFamily.GAUGE)
    assert next_tests_family.Metric({"queue": "a"}).value() == 0


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: COUNTER.Metric().increment(-1), "cannot grow by -1"),
        (lambda: COUNTER.Metric().increment(math.nan), "cannot grow by nan"),
        (lambda: COUNTER.Metric().set(1), "no set"),
        (lambda: COUNTER.Metric().observe(1), "no observe"),
        (lambda: COUNTER.Metric(buckets=[1]), "takes no buckets"),
        (lambda: COUNTER.Metric({"code": 200}), "a str to a str"),
        (lambda: HISTOGRAM.Metric(), "needs buckets"),
        (lambda: HISTOGRAM.Metric({"a": "b"}, [2, 1]), "ascending"),
        (lambda: HISTOGRAM.Metric(buckets=[1, math.inf]).increment(1), "no increment"),
        (lambda: HISTOGRAM.Metric(buckets=[1]).value(), "no value"),
        (lambda: MetricFamily("two words", "", MetricFamily.GAUGE), "must match"),
        (lambda: MetricFamily("brief", "", MetricFamily.GAUGE).Metric().set(1), "has been deleted"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(TritonModelException, match=cause):
        mistake()


def test_a_name_may_start_with_inf():
    family = MetricFamily("inf_seconds", "Time in inference.", MetricFamily.GAUGE)
    assert family.Metric().value() == 0
