"""The flags of `tritonserver`, which `serve` takes too, so that a launch line carries over."""

from collections.abc import Iterator
from functools import partial

from handrail.core.errors import HandrailError
from handrail.settings import value_types as kinds
from handrail.settings.options import EXIT_TIMEOUT_S, ControlMode, ModelGroup
from handrail.settings.setting import Flag, Shape, Values
from handrail.settings.value_types import BOOLEAN, PATTERN, PORT, Kind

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


def screen(arguments: list[str]) -> Iterator[str]:
    """Refuses what Handrail lacks, and gives a value to the one flag that Triton takes without."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if (flag := argument.partition("=")[0]) not in _MAY_BE_OFF:
            _refuse(flag)
        is_bare = argument == "--disable-auto-complete-config" and following.lower() not in kinds.BOOLEANS
        yield f"{argument}=true" if is_bare else argument


def needs_triton_model(flag: Flag, values: Values) -> bool:
    is_for_any_server = flag.name == "--log-format" and values[flag.name] == "json"
    return flag.subject is ModelGroup.TRITON and flag.name in values and not is_for_any_server


def _refuse(flag: str) -> None:
    for feature, beginnings in _REFUSED.items():
        if flag.startswith(beginnings):
            raise HandrailError(f"{flag} is not supported: Handrail has no {feature}.")


def _only_off(flag: str, text: str) -> bool:
    if text.lower() == "execution_count" or kinds.boolean(text):
        _refuse(flag)
    return False


def _is_verbose(text: str) -> bool:
    return int(text) > 0 if text.isdigit() else kinds.boolean(text)


_UP_TO_A_DAY = kinds.whole(0, 86400)
_HOST = kinds.text("HOST")
_for_listeners = partial(Flag, panel="Triton's flags")
_for_models = partial(_for_listeners, subject=ModelGroup.TRITON)

FLAGS = (
    _for_models(
        "--model-repository",
        kinds.FOLDER,
        "A folder of Triton models.",
        shape=Shape.LIST,
        # Triton takes any unambiguous beginning of a flag, and the second is common in launch lines.
        other_names=("--model-store", "--model-repo"),
    ),
    _for_models(
        "--model-control-mode",
        kinds.choice(*(mode.value for mode in ControlMode)),
        "When models are loaded and unloaded.",
        default=ControlMode.NONE.value,
    ),
    _for_models(
        "--load-model",
        kinds.text("NAME"),
        "What explicit mode loads at the start; * is all.",
        shape=Shape.LIST,
    ),
    _for_models("--repository-poll-secs", _UP_TO_A_DAY, "How often poll mode looks.", default=15),
    _for_models("--exit-on-error", BOOLEAN, "Stop if a model fails to load at the start.", default=True),
    _for_models("--strict-readiness", BOOLEAN, "Be ready only while every model is.", default=True),
    _for_models(
        "--disable-auto-complete-config", BOOLEAN, "Do not call auto_complete_config; needs no value."
    ),
    _for_models(
        "--strict-model-config",
        BOOLEAN,
        "The older spelling of the same.",
        stands_for="--disable-auto-complete-config",
    ),
    _for_models(
        "--log-verbose",
        Kind("N", "a whole number, true or false", _is_verbose, (int, bool)),
        "Above 0, write the models' verbose lines.",
        default=False,
    ),
    _for_models("--log-info", BOOLEAN, "Write their info lines.", default=True),
    _for_models("--log-warning", BOOLEAN, "Write their warnings.", default=True),
    _for_models("--log-error", BOOLEAN, "Write their errors.", default=True),
    _for_models(
        "--log-format",
        kinds.choice("default", "ISO8601", "json"),
        "Of those lines; json covers the whole log of any server.",
    ),
    _for_models("--log-file", kinds.FILE, "Write those lines here."),
    _for_listeners("--http-port", PORT, "As --port.", stands_for="--port"),
    _for_listeners("--grpc-port", PORT, "For gRPC.", shown_default="--port + 1, if Triton models are served"),
    _for_listeners(
        "--metrics-port", PORT, "For metrics.", shown_default="--port + 2, with --model-repository"
    ),
    _for_listeners("--http-address", _HOST, "For HTTP.", shown_default="--host"),
    _for_listeners("--grpc-address", _HOST, "For gRPC.", shown_default="--host"),
    _for_listeners("--metrics-address", _HOST, "For metrics.", shown_default="that of HTTP"),
    _for_listeners("--allow-http", BOOLEAN, "Serve HTTP.", default=True),
    _for_listeners("--allow-grpc", BOOLEAN, "Serve gRPC.", default=True),
    _for_listeners("--allow-metrics", BOOLEAN, "Serve metrics.", default=True),
    _for_listeners(
        "--http-max-input-size",
        kinds.whole(1, metavar="BYTES"),
        "As --max-body-size.",
        stands_for="--max-body-size",
    ),
    _for_listeners("--http-header-forward-pattern", PATTERN, "HTTP headers that become request parameters."),
    _for_listeners("--grpc-header-forward-pattern", PATTERN, "The same for gRPC's metadata."),
    _for_listeners(
        "--exit-timeout-secs",
        _UP_TO_A_DAY,
        "For open requests after a signal, and for finalize().",
        default=EXIT_TIMEOUT_S,
    ),
    *(_for_models(flag, kinds.text("VALUE"), "") for flag in _MEANINGLESS),
    *(
        _for_listeners(flag, Kind("BOOL", BOOLEAN.expected, partial(_only_off, flag)), "")
        for flag in _MAY_BE_OFF
    ),
)
