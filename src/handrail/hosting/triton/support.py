"""The config options that Handrail lacks. A model that sets one would not behave as written."""

from collections.abc import Iterator

from handrail.core.errors import ErrorCode, HandrailError
from handrail.hosting.triton.config import Config

_REFUSED_BLOCKS = ("dynamic_batching", "sequence_batching", "ensemble_scheduling")  # even when empty
_REFUSED_FIELDS = (
    "batch_input",
    "batch_output",
    "metric_tags",
    "model_metrics",
    "model_repository_agents",
    "model_warmup",
    "runtime",
)
_REFUSED_GROUP_FIELDS = ("gpus", "passive", "rate_limiter")


def check_supported(config: Config) -> None:
    if options := list(dict.fromkeys(_unsupported_options(config))):
        raise HandrailError(f"Handrail does not support {', '.join(options)}", ErrorCode.UNSUPPORTED)


def _unsupported_options(config: Config) -> Iterator[str]:
    if config["backend"] != "python":
        field = "backend" if config["backend"] else "platform"
        yield f'{field} "{config[field]}"'
    yield from (name for name in _REFUSED_BLOCKS if name in config)
    yield from (name for name in _REFUSED_FIELDS if config.get(name))
    for block, switch in (("model_transaction_policy", "decoupled"), ("response_cache", "enable")):
        if config.get(block, {}).get(switch):
            yield f"{block}.{switch}"
    if "EXECUTION_ENV_PATH" in config["parameters"]:
        yield "the parameter EXECUTION_ENV_PATH"
    if any(tensor["data_type"] == "TYPE_BF16" for tensor in config["input"] + config["output"]):
        yield "TYPE_BF16"
    if sum(group["count"] for group in config["instance_group"]) > 1:
        yield "an instance_group count above 1"
    for group in config["instance_group"]:
        if group["kind"] not in ("KIND_CPU", "KIND_MODEL"):
            yield f"instance_group.kind {group['kind']}"
        yield from (f"instance_group.{name}" for name in _REFUSED_GROUP_FIELDS if group.get(name))
