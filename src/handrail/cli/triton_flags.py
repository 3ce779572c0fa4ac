"""The flags of `tritonserver`, which `serve` takes too, so that a launch line carries over."""

from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from handrail.cli.logs import switch_to_json
from handrail.core.errors import HandrailError

# A flag, the kind of its value, and its help.
_FOR_MODELS = (
    ("--model-repository", "FOLDER", "A folder of Triton models. Repeatable."),
    ("--model-control-mode", "MODE", "none, poll or explicit. Default: none."),
    ("--load-model", "NAME", "What explicit mode loads at the start; * is all. Repeatable."),
    ("--repository-poll-secs", "N", "How often poll mode looks. Default: 15."),
    ("--exit-on-error", "BOOL", "Stop if a model fails to load at the start. Default: true."),
    ("--strict-readiness", "BOOL", "Be ready only while every model is. Default: true."),
    ("--disable-auto-complete-config", "", "Do not call auto_complete_config."),
    ("--strict-model-config", "BOOL", "The older spelling of the same."),
    ("--log-verbose", "N", "Above 0, write the models' verbose lines."),
    ("--log-info", "BOOL", "Write their info lines. Default: true."),
    ("--log-warning", "BOOL", "Write their warnings. Default: true."),
    ("--log-error", "BOOL", "Write their errors. Default: true."),
    ("--log-format", "FORMAT", "default, ISO8601, or json, which covers the whole log of any server."),
    ("--log-file", "FILE", "Write those lines here."),
)
_FOR_LISTENERS = (
    ("--http-port", "PORT", "As --port."),
    ("--grpc-port", "PORT", "Default: --port + 1, if Triton models are served."),
    ("--metrics-port", "PORT", "Default: --port + 2, with --model-repository."),
    ("--http-address", "HOST", "Default: --host."),
    ("--grpc-address", "HOST", "Default: --host."),
    ("--metrics-address", "HOST", "Default: that of HTTP."),
    ("--allow-http", "BOOL", "Serve HTTP."),
    ("--allow-grpc", "BOOL", "Serve gRPC."),
    ("--allow-metrics", "BOOL", "Serve metrics."),
    ("--http-max-input-size", "BYTES", "The largest HTTP body. Default: 64 MiB."),
    ("--http-header-forward-pattern", "REGEX", "HTTP headers that become request parameters."),
    ("--grpc-header-forward-pattern", "REGEX", "The same for gRPC's metadata."),
    ("--exit-timeout-secs", "N", "For open requests after a signal, and for finalize(). Default: 30."),
)
# These tune parts of Triton that Handrail does not have.
_MEANINGLESS = (
    *("--backend-config", "--backend-directory", "--http-thread-count", "--model-load-thread-count"),
    *("--pinned-memory-pool-byte-size", "--cuda-memory-pool-byte-size"),
    *("--allow-gpu-metrics", "--allow-cpu-metrics", "--metrics-interval-ms"),
    *("--grpc-keepalive-time", "--grpc-keepalive-timeout", "--grpc-keepalive-permit-without-calls"),
)
# Each is refused, with any flag whose name it begins, unless its value switches the feature off.
_REFUSED = {
    "client certificates; put a proxy that has them in front": ("--grpc-use-ssl-mutual", "--grpc-root-cert"),
    "TLS for gRPC alone; --tls-cert and --tls-key put it on every port": (
        *("--grpc-use-ssl", "--grpc-server-cert", "--grpc-server-key"),
    ),
    "keys for single routes; --api-key covers them all": (
        *("--http-restricted-api", "--grpc-restricted-protocol"),
    ),
    "response cache": ("--cache-config", "--cache-directory", "--response-cache-byte-size"),
    "tracing": ("--trace-",),
    "optional metrics": ("--metrics-config",),
    "rate limiter": ("--rate-limit",),
    "model namespaces": ("--model-namespacing",),
    "alternative configs": ("--model-config-name",),
    "shared memory for clients": ("--allow-client-shm",),
    "port of its own for SageMaker": ("--allow-sagemaker", "--sagemaker-"),
    "port of its own for Vertex AI": ("--allow-vertex-ai", "--vertex-ai-"),
}
_MAY_BE_OFF = (
    *("--grpc-use-ssl", "--grpc-use-ssl-mutual", "--rate-limit", "--model-namespacing"),
    *("--allow-client-shm", "--allow-sagemaker", "--allow-vertex-ai"),
)
# Triton takes any unambiguous beginning of a flag, and this one is common in launch lines.
_OTHER_NAMES = {"--model-repository": ["--model-store", "--model-repo"]}
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class TritonFlags:
    """The values that were given. Of a flag that is not repeatable, the last one counts."""

    def __init__(self, context: typer.Context) -> None:
        self._given: dict[str, list[str]] = context.meta.get(__name__, {})
        for flag in _MAY_BE_OFF:
            if self.switch(flag, default=False, words={"execution_count": True}):
                _refuse(flag)

    def __contains__(self, flag: str) -> bool:
        return flag in self._given

    @property
    def for_models(self) -> tuple[str, ...]:
        """Those given that mean nothing without a Triton model."""
        given = (flag for flag in (*(row[0] for row in _FOR_MODELS), *_MEANINGLESS) if flag in self)
        return tuple(flag for flag in given if flag != "--log-format" or self.log_format != "json")

    @property
    def log_format(self) -> str:
        return self.choice("--log-format", ("default", "ISO8601", "json"))

    def texts(self, flag: str) -> tuple[str, ...]:
        return tuple(self._given.get(flag, ()))

    def text(self, flag: str) -> str | None:
        return self._given[flag][-1] if flag in self else None

    def switch(self, flag: str, *, default: bool, words: dict[str, bool] | None = None) -> bool:
        if (text := self.text(flag)) is None:
            return default
        if (value := (_BOOLEANS | (words or {})).get(text.lower())) is None:
            raise HandrailError(f"{flag} takes true or false, and '{text}' is neither.")
        return value

    def number(self, flag: str, least: int = 0, most: int = 2**62) -> int | None:
        if (text := self.text(flag)) is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
            span = f"from {least}" if most == 2**62 else f"from {least} to {most}"
            raise HandrailError(f"{flag} takes a whole number {span}, and '{text}' is not one.")
        return int(text)

    def choice(self, flag: str, choices: tuple[str, ...]) -> str:
        """The first is the default."""
        text = self.text(flag)
        for choice in choices:
            if text is None or text.lower() == choice.lower():
                return choice
        raise HandrailError(f"{flag} takes one of {', '.join(choices)}, and '{text}' is none of them.")


class WithTritonFlags(TyperCommand):
    """A command with these flags beside its own. It reads them through `TritonFlags`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += _declare()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_screen(args)))

    def invoke(self, ctx: Any) -> Any:
        """The log's form is settled before the command can write to it."""
        if TritonFlags(ctx).log_format == "json":
            switch_to_json()
        return super().invoke(ctx)


def _declare() -> list[Any]:
    """Typer makes options only of a function's parameters, so this gives it such a function."""
    rows = [*_FOR_MODELS, *_FOR_LISTENERS, *((flag, "", "") for flag in _MEANINGLESS + _MAY_BE_OFF)]

    def carrier() -> None: ...

    vars(carrier)["__signature__"] = Signature([_parameter(*row) for row in rows])
    commands = typer.Typer(add_completion=False)
    commands.command()(carrier)
    return typer.main.get_command(commands).params


def _parameter(flag: str, value: str, help_text: str) -> Parameter:
    def keep(context: typer.Context, values: list[str] | None) -> None:
        if values:
            context.meta.setdefault(__name__, {})[flag] = values

    option = typer.Option(
        flag,
        *_OTHER_NAMES.get(flag, ()),
        callback=keep,
        expose_value=False,
        metavar=value or " ",
        help=help_text,
        hidden=not help_text,
        rich_help_panel="Triton's flags",
    )
    name = flag.removeprefix("--").replace("-", "_")
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, option]
    )


def _screen(arguments: list[str]) -> Iterator[str]:
    """Refuses what Handrail lacks, and gives a value to the one flag that Triton takes without."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if (flag := argument.partition("=")[0]) not in _MAY_BE_OFF:
            _refuse(flag)
        is_bare = argument == "--disable-auto-complete-config" and following.lower() not in _BOOLEANS
        yield f"{argument}=true" if is_bare else argument


def _refuse(flag: str) -> None:
    for feature, beginnings in _REFUSED.items():
        if flag.startswith(beginnings):
            raise HandrailError(f"{flag} is not supported: Handrail has no {feature}.")
