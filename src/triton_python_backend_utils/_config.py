"""A model's config in its JSON form: look-ups, and the edits that `auto_complete_config` may make."""

import json
from typing import Any

Entry = dict[str, Any]

_REQUIRED_KEYS = ("name", "data_type", "dims")
_UNSET_VALUES: Entry = {"data_type": "TYPE_INVALID", "dims": []}


class ModelConfig:
    """An edit may add to what config.pbtxt says. One that contradicts it is a ValueError."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Entry = json.loads(model_config)  # Triton's name for it, which models reach for

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Entry:
        """Not a copy: changes to it take effect."""
        return self._model_config

    def add_input(self, input: Entry) -> None:  # noqa: A002
        self._add("input", input, (*_REQUIRED_KEYS, "optional"))

    def add_output(self, output: Entry) -> None:
        self._add("output", output, _REQUIRED_KEYS)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (present := self._model_config.get("max_batch_size", 0)) > max_batch_size:
            raise ValueError(
                f"The config has max_batch_size {present}, which cannot fall to {max_batch_size}."
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(f"The config has {scheduler}, which rules out dynamic_batching.")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Entry) -> None:
        _check_keys("The transaction policy", transaction_policy_dict, ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _complete("The transaction policy", policy, transaction_policy_dict)

    def _add(self, role: str, entry: Entry, allowed_keys: tuple[str, ...]) -> None:
        _check_keys(f"An {role}", entry, allowed_keys)
        if missing := [key for key in _REQUIRED_KEYS if key not in entry]:
            raise ValueError(f"An {role} needs {', '.join(missing)}.")
        given = {**entry, "dims": list(entry["dims"])}
        if present := _entry_named(self._model_config, role, entry["name"]):
            _complete(f"The {role} '{entry['name']}'", present, given)
        else:
            self._model_config.setdefault(role, []).append(given)


def get_input_config_by_name(model_config: Entry, name: str) -> Entry | None:
    return _entry_named(model_config, "input", name)


def get_output_config_by_name(model_config: Entry, name: str) -> Entry | None:
    return _entry_named(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Entry) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _entry_named(config: Entry, role: str, name: str) -> Entry | None:
    return next((entry for entry in config.get(role, ()) if entry["name"] == name), None)


def _check_keys(subject: str, given: Entry, allowed: tuple[str, ...]) -> None:
    if unknown := [key for key in given if key not in allowed]:
        raise ValueError(f"{subject} takes {', '.join(allowed)}, and not {unknown[0]!r}.")


def _complete(subject: str, present: Entry, given: Entry) -> None:
    for key, value in given.items():
        if present.get(key, value) not in (value, _UNSET_VALUES.get(key)):
            raise ValueError(f"{subject} has {key} {present[key]} in the config, not {value}.")
    present.update(given)
