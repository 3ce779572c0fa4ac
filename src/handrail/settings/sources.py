"""Lays flags or keywords over a settings file. They beat a model's own setting, and that the top level."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from handrail.core.errors import HandrailError
from handrail.settings.declarations import SETTINGS, SettingValues, cluster
from handrail.settings.options import ModelGroup, ModelRequirement, Settings, TargetSettings
from handrail.settings.resolve import needs_model, resolve
from handrail.settings.setting import Arity, EntryPoint, Setting
from handrail.settings.toml_file import (
    ModelEntry,
    SettingsFile,
    is_settings_file,
    naming_origin,
    read_settings_file,
)


@dataclass(frozen=True, slots=True)
class SettingSources:
    given: SettingValues  # as flags or keywords
    file: SettingsFile  # its entries include the command line's other targets
    targets: tuple[str, ...] = ()  # as they were given, for the file to be read again

    @property
    def shared(self) -> SettingValues:
        """The server's values, and those of a model that has none of its own."""
        return _merge(self.file.values, self.given)

    def only_for(self, entry_point: EntryPoint) -> "SettingSources":
        """Without the file's settings that it does not take."""

        def kept(values: SettingValues) -> SettingValues:
            return SettingValues(
                {name: values[name] for name in values if entry_point in SETTINGS[name].entry_points}
            )

        entries = tuple(replace(entry, values=kept(entry.values)) for entry in self.file.entries)
        file = SettingsFile(self.file.name, kept(self.file.values), entries)
        return replace(self.hiding_secrets(), file=file)

    def hiding_secrets(self) -> "SettingSources":
        """For workers that would inherit the variables of `[[keys]]`, as no server has taken those away."""
        blanks = {key.variable: "" for key in self.file.keys if key.variable}
        return replace(self, given=_merge(SettingValues({"--env": blanks}), self.given)) if blanks else self

    def with_only(self, entry: ModelEntry) -> "SettingSources":
        """For a model that a client describes. Its own settings are the later word, so they beat flags."""
        values = SettingValues(self.shared)
        for name in ("--lora", "--model-repository"):  # these name other models
            values.pop(name, None)
        return SettingSources(SettingValues(), replace(self.file, values=values, entries=(entry,)))

    def server_settings(self) -> Settings:
        """For `handrail serve`, where a setting may be meant for a model that comes later."""
        shared = self.shared
        for values in (shared, *(entry.values for entry in self.file.entries)):
            for setting in cluster.SCALING:
                if setting.name in values and not shared["--ray"]:
                    raise HandrailError(f"{setting.name} needs --ray.")
        if shared["--allow-model-changes"]:
            return self.settings(may_go_unused=SETTINGS)
        return self.settings(may_go_unused=["--reload"] if self.file.name else [])

    def settings(
        self, spell: Callable[[Setting], str] = attrgetter("name"), *, may_go_unused: Collection[str] = ()
    ) -> Settings:
        """`spell` gives the way in which one of `given` was written, for messages."""
        shared = self.shared
        settings, targets = resolve(shared), tuple(map(self._target, self.file.entries))
        owned = {name for target in targets for name in target.adapters}
        adapters = {name: source for name, source in shared["--lora"].items() if name not in owned}
        requirements = tuple(
            ModelRequirement(
                spell(one) if one.name in self.given else f"{self.file.name}: {one.key}", one.applies_to
            )
            for one in SETTINGS.values()
            if one.applies_to and needs_model(one, shared) and one.name not in may_go_unused
        )
        server = replace(settings.server, access=replace(settings.server.access, named_keys=self.file.keys))
        return replace(settings, server=server, targets=targets, adapters=adapters, requirements=requirements)

    def _target(self, entry: ModelEntry) -> TargetSettings:
        values = _merge(self.file.values, entry.values, self.given)
        adapters = {name: values["--lora"][name] for name in entry.values["--lora"]}
        own = (SETTINGS[name] for name in entry.values)
        requirements = tuple(_own_requirement(one, one.applies_to, entry) for one in own if one.applies_to)
        with naming_origin(entry.origin):
            return TargetSettings(entry.target, resolve(values).model, adapters, requirements, entry.origin)


def read_sources(targets: Sequence[str], given: SettingValues) -> SettingSources:
    names = [target for target in targets if is_settings_file(target)]
    if len(names) > 1:
        raise HandrailError(f"Give one settings file; '{names[0]}' and '{names[1]}' are two.")
    file = read_settings_file(names[0]) if names else SettingsFile("", SettingValues(), ())
    entries: list[ModelEntry] = []
    for target in targets:
        entries += file.entries if target in names else [ModelEntry(target, SettingValues())]
    return SettingSources(given, replace(file, entries=tuple(entries)), tuple(targets))


def _merge(*layers: SettingValues) -> SettingValues:
    """A later layer wins. Tables are merged name by name, and anything else is replaced."""
    merged = SettingValues()
    for layer in layers:
        for name in layer:
            merged.pop(SETTINGS[name].synonym_of or "", None)
        for name, value in layer.items():
            merged[name] = merged[name] | value if SETTINGS[name].arity is Arity.PAIRS else value
    return merged


def _own_requirement(setting: Setting, group: ModelGroup, entry: ModelEntry) -> ModelRequirement:
    """Code that opts out of acceleration may opt out of overlap too."""
    is_opting_out = group is ModelGroup.ACCELERATED and not entry.values[setting.name]
    return ModelRequirement(setting.key, ModelGroup.CODE if is_opting_out else group)
