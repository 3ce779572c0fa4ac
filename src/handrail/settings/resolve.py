"""Turns values into `Settings`. Each goes to its declared fields; the rules here combine several."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from handrail.core.errors import HandrailError
from handrail.core.specs import LogOptions
from handrail.settings.declarations import SETTINGS, SettingValues, triton
from handrail.settings.options import (
    HTTP_PORT,
    ControlMode,
    ControlOptions,
    ListenAddress,
    ModelGroup,
    ServerOptions,
    Settings,
    TlsFiles,
)
from handrail.settings.setting import Setting

_Record = TypeVar("_Record", bound=Any)

_LAST_PORT = 65535
_GRPC_FLAGS = ("--allow-grpc", "--grpc-port", "--grpc-address", "--grpc-header-forward-pattern")


def resolve(values: SettingValues) -> Settings:
    """With no targets or adapters."""
    settings = Settings()
    for name, setting in SETTINGS.items():
        if name in values and setting.synonym_of not in values:
            value = setting.convert(values[name]) if setting.convert else values[name]
            for path in setting.to.split():
                settings = _with_field(settings, path, value)
    _check_synonyms(values)
    _check_control(settings.triton.control)
    settings = replace(settings, server=_with_addresses(settings.server, values))
    settings = _with_field(settings, "server.access.tls", _tls_files(values))
    return _with_field(settings, "model.environment", _environment(values))


def needs_model(setting: Setting, values: SettingValues) -> bool:
    """Whether the value is pointless unless a model of the setting's group is served."""
    if setting.applies_to is None or setting.name not in values:
        return False
    if setting.applies_to is ModelGroup.TRITON:
        return (setting.name, values[setting.name]) != ("--log-format", "json")
    return bool(values[setting.name] != setting.default_value())


def create_log_file(log: LogOptions) -> None:
    try:
        if log.file:
            Path(log.file).open("ab").close()
    except OSError as error:
        message = f"--log-file names '{log.file}', which cannot be written: {error.strerror}."
        raise HandrailError(message) from error


def _with_field(record: _Record, path: str, value: object) -> _Record:
    name, _, rest = path.partition(".")
    return replace(record, **{name: _with_field(getattr(record, name), rest, value) if rest else value})


def _check_synonyms(values: SettingValues) -> None:
    for name, synonym in (("--port", "--http-port"), ("--max-body-size", "--http-max-input-size")):
        if name in values and synonym in values and values[name] != values[synonym]:
            raise HandrailError(f"{name} and {synonym} mean the same, and they disagree.")


def _check_control(control: ControlOptions) -> None:
    if control.startup_models and control.mode is not ControlMode.EXPLICIT:
        raise HandrailError("--load-model needs --model-control-mode=explicit.")
    if "*" in control.startup_models and len(control.startup_models) > 1:
        raise HandrailError("--load-model=* means every model, so it must stand alone.")


def _with_addresses(server: ServerOptions, values: SettingValues) -> ServerOptions:
    def address(service: str, host: str, port: int) -> ListenAddress:
        return ListenAddress(values.get(f"--{service}-address", host), values.get(f"--{service}-port", port))

    def port_after(offset: int) -> int:
        return base_port + offset if 0 < base_port <= _LAST_PORT - offset else 0

    has_repository = bool(values["--model-repository"])
    http = address("http", values["--host"], values["--port"])
    # In Triton, --http-port moves no other port.
    base_port = HTTP_PORT if has_repository and "--port" not in values and http.port else http.port
    has_metrics_port = has_repository or "--metrics-port" in values or "--metrics-address" in values
    needs_triton = any(needs_model(setting, values) for setting in triton.ALL)
    return replace(
        server,
        http=http if values["--allow-http"] else None,
        grpc=address("grpc", values["--host"], port_after(1)) if values["--allow-grpc"] else None,
        metrics=address("metrics", http.host, port_after(2))
        if server.allows_metrics and has_metrics_port
        else None,
        grpc_is_optional=not (needs_triton or any(flag in values for flag in _GRPC_FLAGS)),
    )


def _tls_files(values: SettingValues) -> TlsFiles | None:
    if ("--tls-cert" in values) != ("--tls-key" in values):
        raise HandrailError("--tls-cert and --tls-key go together.")
    return TlsFiles(values["--tls-cert"], values["--tls-key"]) if "--tls-cert" in values else None


def _environment(values: SettingValues) -> dict[str, str]:
    environment = dict(values["--env"])
    for flag, name, value in (
        ("--task", "HF_TASK", values["--task"]),
        ("--trust-remote-code", "HF_TRUST_REMOTE_CODE", "1" if values["--trust-remote-code"] else "0"),
    ):
        if flag in values and environment.setdefault(name, value) != value:
            raise HandrailError(f"{flag} and --env give '{name}' two values.")
    return environment
