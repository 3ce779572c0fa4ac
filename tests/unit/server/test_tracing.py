"""OpenTelemetry's variables, in the cases that send nothing."""

import os
import sys

import pytest

from handrail.server.tracing import start_tracing
from handrail.system.installation import install_command
from tests.support.timings import http_collector


@pytest.fixture
def start(monkeypatch):
    def start(*, has_endpoint=True, **variables):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        for name, value in ((collector.variables if has_endpoint else {}) | variables).items():
            monkeypatch.setenv(name, value)
        return start_tracing()

    with http_collector() as collector:
        yield start


def test_there_are_no_traces_unless_the_variables_ask_for_them(start, caplog):
    assert start(has_endpoint=False, OTEL_SERVICE_NAME="shop") is None
    assert start(OTEL_SDK_DISABLED="TRUE") is start(OTEL_TRACES_EXPORTER="none") is None
    assert caplog.messages == []


def test_a_missing_extra_is_named(start, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "handrail.server.spans", None)
    assert start() is None
    assert caplog.messages == [
        f"OpenTelemetry's variables are set, but traces need the 'otel' extra: {install_command('otel')}"
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"), ("OTEL_TRACES_EXPORTER", "pigeon")]
)
def test_a_wrong_value_is_named(start, caplog, name, value):
    assert start(**{name: value}) is None
    assert value in caplog.messages[0]
