"""Turns --host, --port and Triton's flags into the settings of the whole server."""

from pathlib import Path
from typing import TypeVar

from handrail.core.errors import HandrailError
from handrail.core.specs import LogOptions
from handrail.settings import value_types as kinds
from handrail.settings.declarations import triton as triton_flags
from handrail.settings.declarations.access import access_options
from handrail.settings.options import ControlMode, ControlOptions, ListenAddress, ServerOptions, TritonOptions
from handrail.settings.setting import Flag, Values

_T = TypeVar("_T")

HTTP_PORT = 8000
_LAST_PORT = 65535
_GRPC_FLAGS = ("--allow-grpc", "--grpc-port", "--grpc-address", "--grpc-header-forward-pattern")

FLAGS = (
    Flag("--host", kinds.text("HOST"), "The address to listen on.", "Listening", default="127.0.0.1"),
    Flag("--port", kinds.PORT, "The HTTP port; 0 takes a free one.", "Listening", default=HTTP_PORT),
)


def triton_options(values: Values) -> TritonOptions:
    return TritonOptions(
        values["--model-repository"], _control(values), _log(values), values["--exit-timeout-secs"]
    )


def listeners(values: Values) -> ServerOptions:
    has_repository, has_port = bool(values["--model-repository"]), "--port" in values
    host, port = values["--host"], _first(values["--http-port"], values["--port"])
    if has_port and port != values["--port"]:
        raise HandrailError("--port and --http-port mean the same, and they disagree.")
    http = ListenAddress(_first(values["--http-address"], host), port)
    # In Triton, --http-port moves no other port.
    base_port = HTTP_PORT if has_repository and not has_port and port else port
    grpc = _beside(values, "grpc", host, base_port, offset=1)
    metrics = _beside(values, "metrics", http.host, base_port, offset=2)
    has_metrics_port = has_repository or "--metrics-port" in values or "--metrics-address" in values
    needs_triton = any(triton_flags.needs_triton_model(flag, values) for flag in triton_flags.FLAGS)
    return ServerOptions(
        http=http if values["--allow-http"] else None,
        grpc=grpc if values["--allow-grpc"] else None,
        metrics=metrics if values["--allow-metrics"] and has_metrics_port else None,
        grpc_is_optional=not (needs_triton or any(flag in values for flag in _GRPC_FLAGS)),
        allows_metrics=values["--allow-metrics"],
        http_header_pattern=values["--http-header-forward-pattern"] or None,
        grpc_header_pattern=values["--grpc-header-forward-pattern"] or None,
        drain_s=values["--exit-timeout-secs"],
        access=access_options(values),
        logs_requests=values["--access-log"],
    )


def loopback_notice(values: Values, chosen: ServerOptions) -> str | None:
    """Triton listens on every address, so a launch line that is carried over reaches fewer clients."""
    served = (("HTTP", "--http-address", chosen.http), ("gRPC", "--grpc-address", chosen.grpc))
    names = " and ".join(name for name, flag, address in served if address and flag not in values)
    if "--host" in values or not names or not values["--model-repository"]:
        return None
    return f"Unlike Triton, Handrail serves {names} on loopback only; --host 0.0.0.0 lets other machines in."


def create_log_file(log: LogOptions) -> None:
    try:
        if log.file:
            Path(log.file).open("ab").close()
    except OSError as error:
        message = f"--log-file names '{log.file}', which cannot be written: {error.strerror}."
        raise HandrailError(message) from error


def _first(value: _T | None, default: _T) -> _T:
    return default if value is None else value


def _beside(values: Values, service: str, host: str, base_port: int, offset: int) -> ListenAddress:
    port = base_port + offset if 0 < base_port <= _LAST_PORT - offset else 0
    return ListenAddress(
        _first(values[f"--{service}-address"], host), _first(values[f"--{service}-port"], port)
    )


def _control(values: Values) -> ControlOptions:
    mode, names = ControlMode(values["--model-control-mode"]), tuple(dict.fromkeys(values["--load-model"]))
    if names and mode is not ControlMode.EXPLICIT:
        raise HandrailError("--load-model needs --model-control-mode=explicit.")
    if "*" in names and len(names) > 1:
        raise HandrailError("--load-model=* means every model, so it must stand alone.")
    return ControlOptions(
        mode,
        names,
        poll_s=values["--repository-poll-secs"],
        exits_on_error=values["--exit-on-error"],
        has_strict_readiness=values["--strict-readiness"],
        completes_config=not _first(
            values["--disable-auto-complete-config"], values["--strict-model-config"]
        ),
    )


def _log(values: Values) -> LogOptions:
    file = values["--log-file"]
    return LogOptions(
        verbose=values["--log-verbose"],
        info=values["--log-info"],
        warning=values["--log-warning"],
        error=values["--log-error"],
        iso8601=values["--log-format"] == "ISO8601",
        file=str(Path(file).absolute()) if file else None,  # a model may change its working folder
    )
