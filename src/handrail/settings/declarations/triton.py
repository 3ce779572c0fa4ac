"""The flags of `tritonserver`, which `serve` takes too, so that a launch line carries over."""

from collections.abc import Iterator
from functools import partial
from operator import not_
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import DEFAULT_MAX_BATCH_SIZE
from handrail.settings.options import EXIT_TIMEOUT_S, ControlMode, ModelGroup
from handrail.settings.setting import LOAD, SERVE, Arity, Setting
from handrail.settings.value_types import (
    BOOLEAN,
    BOOLEANS,
    FILE,
    FOLDER,
    PATTERN,
    PORT,
    ValueType,
    boolean,
    choice,
    enum_choice,
    text,
    whole,
)

# These tune parts of Triton that Handrail does not have.
_MEANINGLESS = (
    *("--backend-directory", "--http-thread-count", "--model-load-thread-count"),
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
    "port of its own for SageMaker": ("--allow-sagemaker", "--sagemaker-"),
    "port of its own for Vertex AI": ("--allow-vertex-ai", "--vertex-ai-"),
}
_MAY_BE_OFF = (
    *("--grpc-use-ssl", "--grpc-use-ssl-mutual", "--rate-limit", "--model-namespacing"),
    *("--allow-sagemaker", "--allow-vertex-ai"),
)


def screen(arguments: list[str]) -> Iterator[str]:
    """Refuses what Handrail lacks, and gives a value to the one flag that Triton takes without."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if (flag := argument.partition("=")[0]) not in _MAY_BE_OFF:
            _refuse(flag)
        is_bare = argument == "--disable-auto-complete-config" and following.lower() not in BOOLEANS
        yield f"{argument}=true" if is_bare else argument


def _refuse(flag: str) -> None:
    for feature, beginnings in _REFUSED.items():
        if flag.startswith(beginnings):
            raise HandrailError(f"{flag} is not supported: Handrail has no {feature}.")


def _only_off(flag: str, given: str) -> bool:
    if given.lower() == "execution_count" or boolean(given):
        _refuse(flag)
    return False


def _is_verbose(given: str) -> bool:
    return int(given) > 0 if given.isdigit() else boolean(given)


def _default_max_batch_size(options: tuple[str, ...]) -> int:
    """The one backend option that clients would notice. ONNX Runtime's own wins over the one for all."""
    given = {name: value for name, _, value in (option.partition("=") for option in options)}
    name = "default-max-batch-size"
    if not (
        size := given.get(f"onnxruntime,{name}", given.get(name, str(DEFAULT_MAX_BATCH_SIZE)))
    ).isdecimal():
        raise HandrailError(f"The {name} of --backend-config must be a whole number, not '{size}'.")
    return int(size)


_UP_TO_A_DAY = whole(0, 86400)
_HOST = text("HOST")
_for_listeners = partial(Setting, section="Triton's flags")
_for_models = partial(_for_listeners, applies_to=ModelGroup.TRITON, entry_points=SERVE | LOAD)
_no_auto_complete = partial(_for_models, to="triton.control.completes_config", convert=not_)
_forwarding = partial(_for_listeners, convert=lambda pattern: pattern or None)

ALL = (
    _for_models(
        "--model-repository",
        FOLDER,
        "A folder of Triton models.",
        "triton.repositories",
        arity=Arity.LIST,
        # Triton takes any unambiguous beginning of a flag, and the second is common in launch lines.
        other_names=("--model-store", "--model-repo"),
    ),
    _for_models(
        "--model-control-mode",
        enum_choice(ControlMode),
        "When models are loaded and unloaded.",
        "triton.control.mode",
    ),
    _for_models(
        "--load-model",
        text("NAME"),
        "What explicit mode loads at the start; * is all.",
        "triton.control.startup_models",
        convert=lambda names: tuple(dict.fromkeys(names)),
        arity=Arity.LIST,
    ),
    _for_models(
        "--repository-poll-secs",
        _UP_TO_A_DAY,
        "Seconds between poll mode's scans; 0 stops them.",
        "triton.control.poll_s",
    ),
    _for_models(
        "--exit-on-error",
        BOOLEAN,
        "Stop if a model fails to load at the start.",
        "triton.control.exits_on_error",
    ),
    _for_models(
        "--strict-readiness",
        BOOLEAN,
        "Be ready only while every model is.",
        "triton.control.has_strict_readiness",
        entry_points=SERVE,
    ),
    _no_auto_complete(
        "--disable-auto-complete-config", BOOLEAN, "Complete no config from its model; needs no value."
    ),
    _no_auto_complete(
        "--strict-model-config",
        BOOLEAN,
        "As --disable-auto-complete-config.",
        synonym_of="--disable-auto-complete-config",
    ),
    _for_models(
        "--backend-config",
        text("OPTION"),
        "default-max-batch-size=N is for configs completed from an ONNX graph; others have no effect.",
        "triton.control.default_max_batch_size",
        convert=_default_max_batch_size,
        arity=Arity.LIST,
    ),
    _for_models(
        "--log-verbose",
        ValueType("N", "a whole number, true or false", _is_verbose, (int, bool)),
        "Above 0, write the verbose lines of the models' Logger.",
        "triton.log.verbose",
    ),
    _for_models("--log-info", BOOLEAN, "Write the Logger's info lines.", "triton.log.info"),
    _for_models("--log-warning", BOOLEAN, "Write the Logger's warnings.", "triton.log.warning"),
    _for_models("--log-error", BOOLEAN, "Write the Logger's errors.", "triton.log.error"),
    _for_models(
        "--log-format",
        choice("default", "ISO8601", "json"),
        "The Logger's format; json covers the whole log of any server.",
        "triton.log.iso8601",
        convert=lambda name: name == "ISO8601",
        entry_points=SERVE,
    ),
    _for_models(
        "--log-file",
        FILE,
        "Write the Logger's lines to this file.",
        "triton.log.file",
        convert=lambda file: str(Path(file).absolute()) if file else None,  # a model may change its folder
    ),
    _for_listeners("--http-port", PORT, "As --port.", synonym_of="--port"),
    _for_listeners(
        "--grpc-port", PORT, "The gRPC port.", shown_default="--port + 1, if Triton models are served"
    ),
    _for_listeners(
        "--metrics-port", PORT, "The metrics port.", shown_default="--port + 2, with a repository"
    ),
    _for_listeners("--http-address", _HOST, "The address for HTTP.", shown_default="--host"),
    _for_listeners("--grpc-address", _HOST, "The address for gRPC.", shown_default="--host"),
    _for_listeners("--metrics-address", _HOST, "The address for metrics.", shown_default="that of HTTP"),
    _for_listeners("--allow-http", BOOLEAN, "Serve HTTP.", default=True),
    _for_listeners("--allow-grpc", BOOLEAN, "Serve gRPC.", default=True),
    _for_listeners("--allow-metrics", BOOLEAN, "Serve metrics.", "server.allows_metrics"),
    _for_listeners(
        "--allow-client-shm",
        BOOLEAN,
        "Let clients on loopback pass tensors in system shared memory.",
        "server.allows_shared_memory",
    ),
    _for_listeners(
        "--http-max-input-size",
        whole(1, metavar="BYTES"),
        "As --max-body-size.",
        "model.limits.max_body_bytes",
        synonym_of="--max-body-size",
    ),
    _forwarding(
        "--http-header-forward-pattern",
        PATTERN,
        "HTTP headers that become request parameters.",
        "server.http_header_pattern",
    ),
    _forwarding(
        "--grpc-header-forward-pattern",
        PATTERN,
        "gRPC metadata that become request parameters.",
        "server.grpc_header_pattern",
    ),
    _for_listeners(
        "--exit-timeout-secs",
        _UP_TO_A_DAY,
        "The time for open requests after a signal, and for finalize().",
        "server.drain_s triton.finalize_s",
        default=EXIT_TIMEOUT_S,
        entry_points=SERVE | LOAD,
    ),
    *(_for_models(flag, text("VALUE"), "") for flag in _MEANINGLESS),
    *(
        _for_listeners(flag, ValueType("BOOL", BOOLEAN.expected, partial(_only_off, flag)), "")
        for flag in _MAY_BE_OFF
    ),
)
