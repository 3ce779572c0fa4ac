"""An ensemble's steps, and the checks at load that they fit together."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo
from handrail.core.repository import Repository
from handrail.core.signature import Signature
from handrail.schemas.model_config import Config
from handrail.triton.ensemble.ports import TensorPort, input_port, output_port
from handrail.triton.signatures import signature_of

_LATEST = -1


@dataclass(frozen=True, slots=True)
class Step:
    model_name: str
    model_version: int | None  # None: the highest that is served
    inputs: dict[str, str]  # in both, the model's name for a tensor leads to the ensemble's
    outputs: dict[str, str]


def member_names(config: Config) -> list[str]:
    """The models that its steps name, each once. A model that is no ensemble has none."""
    return list(dict.fromkeys(entry["model_name"] for entry in _entries(config)))


def read_steps(config: Config) -> list[Step]:
    """Each comes after those that produce its inputs."""
    steps = [_read_step(entry) for entry in _entries(config)]
    makers = {name: index for index, step in enumerate(steps) for name in step.outputs.values()}
    earlier = {
        index: [makers[name] for name in step.inputs.values() if name in makers]
        for index, step in enumerate(steps)
    }
    try:
        return [steps[index] for index in TopologicalSorter(earlier).static_order()]
    except CycleError as error:
        cycle = " -> ".join(steps[index].model_name for index in error.args[1])
        raise HandrailError(f"the ensemble's steps form a cycle: {cycle}") from error


def steps_for(outputs: Collection[str], steps: Sequence[Step]) -> list[Step]:
    """The steps that lead to these outputs, each cut down to the tensors that something reads."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if read := {own: name for own, name in step.outputs.items() if name in wanted}:
            kept.append(Step(step.model_name, step.model_version, step.inputs, read))
            wanted.update(step.inputs.values())
    return kept[::-1]


def check_ensemble(config: Config, repository: Repository) -> Config:
    """Hold the steps against the models that are served now. Returns the config with `decoupled` set."""
    signature = signature_of(config)
    _check_sources(signature, [_read_step(entry) for entry in _entries(config)])
    steps = read_steps(config)
    _check_uses(signature, steps)
    _check_nesting([config["name"]], steps, repository)
    members = [_find_member(step, repository) for step in steps]
    for step, member in zip(steps, members, strict=True):
        _check_member(step, member, signature)
    _check_ports(signature, steps, members)
    return config | {
        # An unset max_inflight_requests is left out, as older clients' schemas do not have the field.
        "ensemble_scheduling": {key: value for key, value in config["ensemble_scheduling"].items() if value},
        "model_transaction_policy": {"decoupled": any(info.is_decoupled for info in members)},
    }


def _entries(config: Config) -> list[Config]:
    return list(config.get("ensemble_scheduling", {}).get("step", ()))


def _read_step(entry: Config) -> Step:
    name, version = entry["model_name"], entry["model_version"]
    if not name:
        raise HandrailError("a step of the ensemble has no model_name")
    if entry["model_namespace"]:
        raise HandrailError(f"the step '{name}' sets model_namespace, which is not supported")
    return Step(name, None if version == _LATEST else version, entry["input_map"], entry["output_map"])


def _check_sources(signature: Signature, steps: Sequence[Step]) -> None:
    if not steps:
        raise HandrailError("an ensemble needs ensemble_scheduling with at least one step")
    made = Counter(name for step in steps for name in step.outputs.values())
    for name, count in made.items():
        if name in signature.inputs:
            raise HandrailError(f"a step produces '{name}', which is already an input of the ensemble")
        if count > 1:
            makers = ", ".join(step.model_name for step in steps if name in step.outputs.values())
            raise HandrailError(f"the tensor '{name}' is produced {count} times, by: {makers}")
    for name in signature.outputs:
        if name not in made:
            raise HandrailError(f"no step produces the ensemble's output '{name}'")
    for step in steps:
        for name in step.inputs.values():
            if name not in made and name not in signature.inputs:
                raise HandrailError(
                    f"the step '{step.model_name}' reads '{name}', "
                    "which is neither an input of the ensemble nor produced by a step"
                )


def _check_uses(signature: Signature, steps: Sequence[Step]) -> None:
    used = {name for step in steps_for(signature.outputs, steps) for name in step.outputs.values()}
    for step in steps:
        if used.isdisjoint(step.outputs.values()):
            raise HandrailError(f"the step '{step.model_name}' leads to no output, so it would never run")
    for name in signature.inputs:
        if not any(name in step.inputs.values() for step in steps):
            raise HandrailError(f"no step reads the ensemble's input '{name}'")


def _check_nesting(path: list[str], steps: Sequence[Step], repository: Repository) -> None:
    for step in steps:
        inner = [*path, step.model_name]
        if step.model_name in path:
            raise HandrailError(f"the ensemble contains itself: {' -> '.join(inner)}")
        if (member := _find_member(step, repository)).is_ensemble:
            _check_nesting(inner, read_steps(json.loads(member.config_json or "{}")), repository)


def _find_member(step: Step, repository: Repository) -> ModelInfo:
    try:
        return repository.find(step.model_name, step.model_version).info
    except HandrailError as error:
        version = "" if step.model_version is None else f"version {step.model_version} of "
        advice = "; model_version: -1 takes the latest" if step.model_version == 0 else ""
        message = f"the ensemble needs {version}the model '{step.model_name}', which is not loaded{advice}"
        raise HandrailError(message) from error


def _check_member(step: Step, member: ModelInfo, ensemble: Signature) -> None:
    own, subject = member.signature, f"the step '{step.model_name}'"
    assert own is not None
    for role, mapped, declared in (("input", step.inputs, own.inputs), ("output", step.outputs, own.outputs)):
        for name in mapped:
            if name not in declared:
                raise HandrailError(
                    f"{subject} has the key '{name}' in its {role}_map, "
                    f"but that model's {role}s are: {', '.join(declared) or 'none'}"
                )
    for name, spec in own.inputs.items():
        if not spec.optional and name not in step.inputs:
            raise HandrailError(f"{subject} maps nothing to its model's required input '{name}'")
    if 0 < own.max_batch_size < ensemble.max_batch_size:
        raise HandrailError(
            f"the ensemble has max_batch_size {ensemble.max_batch_size}, "
            f"but the model '{member.name}' takes only {own.max_batch_size}"
        )


def _check_ports(signature: Signature, steps: Sequence[Step], members: Sequence[ModelInfo]) -> None:
    sources: dict[str, tuple[str, TensorPort]] = {}
    for name, place, port in _ports(signature, steps, members):
        source_place, source = sources.setdefault(name, (place, port))
        if not port.agrees_with(source):
            raise HandrailError(f"the tensor '{name}' is {source} {source_place}, but {port} {place}")


def _ports(
    signature: Signature, steps: Sequence[Step], members: Sequence[ModelInfo]
) -> Iterator[tuple[str, str, TensorPort]]:
    """Every declaration of every tensor, with its place. A tensor's source comes before its readers."""
    for name in signature.inputs:
        yield name, "as the ensemble's input", input_port(signature, name, from_inside=True)
    for step, member in zip(steps, members, strict=True):
        assert member.signature is not None
        for own, name in step.inputs.items():
            yield name, f"as the input '{own}' of '{member.name}'", input_port(member.signature, own)
        for own, name in step.outputs.items():
            yield name, f"as the output '{own}' of '{member.name}'", output_port(member.signature, own)
    for name in signature.outputs:
        yield name, "as the ensemble's output", output_port(signature, name, from_inside=True)
