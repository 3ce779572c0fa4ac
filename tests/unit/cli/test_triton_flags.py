"""What a `tritonserver` launch line becomes. Nothing is started."""

import re

import pytest

from handrail.core.errors import HandrailError
from handrail.core.specs import LogOptions
from handrail.settings.options import ControlMode, ControlOptions, ListenAddress

HERE, ANY = "127.0.0.1", "0.0.0.0"


@pytest.mark.parametrize(
    ("line", "ports"),
    [
        ("--model-repository=m", (8000, 8001, 8002)),
        ("--model-repo=m", (8000, 8001, 8002)),
        ("--model-store m --port 9000", (9000, 9001, 9002)),
        ("--model-store m --http-port 9000", (9000, 8001, 8002)),
        ("--model-store m --port 0", (0, 0, 0)),
        ("--model-store m --http-port=0 --grpc-port=7 --metrics-port 9", (0, 7, 9)),
        ("--model-store m --allow-http=false --allow-metrics 0", (None, 8001, None)),
        ("--model-store m --allow-grpc=False", (8000, None, 8002)),
        ("m --port 9000", (9000, 9001, None)),
        ("m --port 65535 --metrics-port=9", (65535, 0, 9)),
    ],
)
def test_the_ports(launch, line, ports):
    _, listeners, _ = launch(line)
    assert tuple(one and one.port for one in (listeners.http, listeners.grpc, listeners.metrics)) == ports


@pytest.mark.parametrize(
    ("flags", "hosts", "notice"),
    [
        ("", (HERE, HERE, HERE), "HTTP and gRPC"),
        (f"--host {ANY}", (ANY, ANY, ANY), None),
        (f"--http-address={ANY}", (ANY, HERE, ANY), "gRPC"),
        (f"--host {ANY} --metrics-address {HERE}", (ANY, ANY, HERE), None),
    ],
)
def test_only_a_flag_opens_a_port_to_other_machines(launch, flags, hosts, notice):
    _, listeners, output = launch(f"--model-repository=m {flags}")
    assert (listeners.http, listeners.grpc, listeners.metrics) == tuple(
        map(ListenAddress, hosts, (8000, 8001, 8002))
    )
    assert re.findall("serves (.*) on loopback", output) == ([notice] if notice else [])


def test_grpc_waits_for_a_triton_model_unless_it_is_asked_for(launch):
    assert launch("m")[1].grpc_is_optional
    assert not launch("m --grpc-port 7")[1].grpc_is_optional


def test_a_whole_launch_line_carries_over(launch, tmp_path):
    settings, listeners, _ = launch(
        "--model-repository=a --model-store b --model-control-mode=EXPLICIT --load-model x --load-model=y "
        "--repository-poll-secs 3 --exit-on-error false --strict-readiness=0 --disable-auto-complete-config "
        f"--log-verbose=2 --log-info=false --log-format ISO8601 --log-file {tmp_path}/log "
        "--exit-timeout-secs=5 --http-max-input-size 100 --http-header-forward-pattern 'x-.*' "
        "--backend-config=python,shm-default-byte-size=1 --backend-config=python,stub-timeout-seconds=9 "
        "--http-thread-count 8 --grpc-keepalive-time=1 --grpc-use-ssl=false --rate-limit off"
    )
    assert (settings.targets, settings.triton.repositories) == ((), ("a", "b"))
    assert settings.triton.control == ControlOptions(ControlMode.EXPLICIT, ("x", "y"), 3, False, False, False)
    assert settings.triton.finalize_s == 5
    assert settings.triton.log == LogOptions(True, False, True, True, True, f"{tmp_path}/log")
    assert (listeners.drain_s, settings.limits.max_body_bytes, listeners.http_header_pattern) == (
        5,
        100,
        "x-.*",
    )


@pytest.mark.parametrize(
    ("line", "completes"),
    [
        ("m", True),
        ("--disable-auto-complete-config m", False),
        ("--disable-auto-complete-config false m", True),
        ("m --strict-model-config=true", False),
        ("m --strict-model-config=false", True),
    ],
)
def test_the_spellings_that_switch_auto_complete_off(launch, line, completes):
    settings, _, _ = launch(line)
    assert [target.text for target in settings.targets] == ["m"]
    assert settings.triton.control.completes_config == completes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grpc-use-ssl=1", "--tls-cert and --tls-key put it on every port"),
        ("--grpc-use-ssl-mutual true", "no client certificates"),
        ("--grpc-server-cert a.pem", "--grpc-server-cert is not supported"),
        ("--http-restricted-api=model-repository:key=value", "--http-restricted-api is not supported"),
        ("--grpc-restricted-protocol x", "--grpc-restricted-protocol is not supported"),
        ("--trace-config level=OFF", "--trace-config is not supported"),
        ("--rate-limit=execution_count", "--rate-limit is not supported"),
        ("--sagemaker-port 1", "--sagemaker-port is not supported"),
        ("--exit-on-error=maybe", "takes true or false"),
        ("--grpc-port 70000", "from 0 to 65535"),
        ("--http-max-input-size=0", "whole number from 1"),
        ("--http-max-input-size=1000 --max-body-size=1KiB", "they disagree"),
        ("--max-body-size=0", "--max-body-size takes a size"),
        ("--port 1 --http-port 2", "they disagree"),
        ("--model-control-mode manual", "one of none, poll, explicit"),
        ("--load-model x", "needs --model-control-mode=explicit"),
        ("--model-control-mode explicit --load-model x --load-model '*'", "must stand alone"),
        ("--grpc-header-forward-pattern '('", "takes a regular expression"),
        ("--log-file /no/such/folder/log", "cannot be written"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(launch, flags, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        launch(f"--model-repository=m {flags}")


@pytest.mark.parametrize(
    ("flag", "nearest"), [("--model-repositry", "--model-repository"), ("--wieghts", "--weights")]
)
def test_a_misspelt_flag_is_refused_with_the_nearest(launch, flag, nearest):
    result = launch(f"{flag}=m")
    assert result.exit_code == 2
    assert "No such option" in result.output
    assert nearest in result.output
