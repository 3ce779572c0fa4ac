"""Turns Triton's flags, with --host and --port, into settings."""

import re
from pathlib import Path
from typing import TypeVar

from handrail.app.settings import EXIT_TIMEOUT_S, Address, Listeners, TritonOptions
from handrail.cli.triton_flags import TritonFlags
from handrail.core.errors import HandrailError
from handrail.core.repository import ControlMode, ControlOptions
from handrail.core.specs import LogOptions

_T = TypeVar("_T")

LOOPBACK = "127.0.0.1"
HTTP_PORT = 8000
_LAST_PORT = 65535
_DAY_S = 86400


def triton_options(flags: TritonFlags) -> TritonOptions:
    repositories = flags.texts("--model-repository")
    return TritonOptions(repositories, _control(flags), _log(flags), _exit_timeout_s(flags), flags.for_models)


def listeners(flags: TritonFlags, host: str | None, port: int | None) -> Listeners:
    has_repository = "--model-repository" in flags
    http_port = flags.number("--http-port", most=_LAST_PORT)
    if None not in (port, http_port) and port != http_port:
        raise HandrailError("--port and --http-port mean the same, and they disagree.")
    http = Address(
        _first(flags.text("--http-address"), host, default=LOOPBACK),
        _first(port, http_port, default=HTTP_PORT),
    )
    # In Triton, --http-port moves no other port.
    base_port = HTTP_PORT if has_repository and port is None and http.port else http.port
    grpc = _beside(flags, "grpc", _first(host, default=LOOPBACK), base_port, offset=1)
    metrics = _beside(flags, "metrics", http.host, base_port, offset=2)
    allows_metrics = flags.switch("--allow-metrics", default=True)
    has_metrics_port = has_repository or "--metrics-port" in flags or "--metrics-address" in flags
    grpc_flags = ("--allow-grpc", "--grpc-port", "--grpc-address", "--grpc-header-forward-pattern")
    return Listeners(
        http=http if flags.switch("--allow-http", default=True) else None,
        grpc=grpc if flags.switch("--allow-grpc", default=True) else None,
        metrics=metrics if allows_metrics and has_metrics_port else None,
        grpc_is_optional=not (flags.for_models or any(flag in flags for flag in grpc_flags)),
        allows_metrics=allows_metrics,
        http_header_pattern=_pattern(flags, "--http-header-forward-pattern"),
        grpc_header_pattern=_pattern(flags, "--grpc-header-forward-pattern"),
        drain_s=_exit_timeout_s(flags),
    )


def loopback_notice(flags: TritonFlags, host: str | None, chosen: Listeners) -> str | None:
    """Triton listens on every address, so a launch line that is carried over reaches fewer clients."""
    served = (("HTTP", "--http-address", chosen.http), ("gRPC", "--grpc-address", chosen.grpc))
    names = " and ".join(name for name, flag, address in served if address and flag not in flags)
    if host is not None or not names or "--model-repository" not in flags:
        return None
    return f"Unlike Triton, Handrail serves {names} on loopback only; --host 0.0.0.0 lets other machines in."


def _first(*values: _T | None, default: _T) -> _T:
    return next((value for value in values if value is not None), default)


def _exit_timeout_s(flags: TritonFlags) -> int:
    return _first(flags.number("--exit-timeout-secs", most=_DAY_S), default=EXIT_TIMEOUT_S)


def _beside(flags: TritonFlags, service: str, host: str, base_port: int, offset: int) -> Address:
    port = base_port + offset if 0 < base_port <= _LAST_PORT - offset else 0
    return Address(
        _first(flags.text(f"--{service}-address"), default=host),
        _first(flags.number(f"--{service}-port", most=_LAST_PORT), default=port),
    )


def _pattern(flags: TritonFlags, flag: str) -> str | None:
    pattern = flags.text(flag)
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError) as error:
        raise HandrailError(
            f"{flag} takes a regular expression, and '{pattern}' is not one: {error}."
        ) from error
    return pattern or None


def _control(flags: TritonFlags) -> ControlOptions:
    mode = ControlMode(flags.choice("--model-control-mode", tuple(mode.value for mode in ControlMode)))
    names = tuple(dict.fromkeys(flags.texts("--load-model")))
    if names and mode is not ControlMode.EXPLICIT:
        raise HandrailError("--load-model needs --model-control-mode=explicit.")
    if "*" in names and len(names) > 1:
        raise HandrailError("--load-model=* means every model, so it must stand alone.")
    is_strict = flags.switch("--strict-model-config", default=False)
    return ControlOptions(
        mode,
        names,
        poll_s=_first(flags.number("--repository-poll-secs", most=_DAY_S), default=15),
        exits_on_error=flags.switch("--exit-on-error", default=True),
        has_strict_readiness=flags.switch("--strict-readiness", default=True),
        completes_config=not flags.switch("--disable-auto-complete-config", default=is_strict),
    )


def _log(flags: TritonFlags) -> LogOptions:
    is_level = (flags.text("--log-verbose") or "").isdigit()
    return LogOptions(
        verbose=bool(flags.number("--log-verbose"))
        if is_level
        else flags.switch("--log-verbose", default=False),
        info=flags.switch("--log-info", default=True),
        warning=flags.switch("--log-warning", default=True),
        error=flags.switch("--log-error", default=True),
        iso8601=flags.log_format == "ISO8601",
        file=_log_file(name) if (name := flags.text("--log-file")) else None,
    )


def _log_file(name: str) -> str:
    file = Path(name).absolute()  # a model may change its working folder
    try:
        file.open("ab").close()
    except OSError as error:
        raise HandrailError(
            f"--log-file names '{name}', which cannot be written: {error.strerror}."
        ) from error
    return str(file)
