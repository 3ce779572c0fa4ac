"""Lays the command line over a settings file. A flag beats a model's own setting, and that the top level."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from handrail.core.errors import HandrailError
from handrail.settings.declarations import FLAGS, Given
from handrail.settings.declarations.models import model_settings
from handrail.settings.declarations.server import triton_options
from handrail.settings.declarations.triton import needs_triton_model
from handrail.settings.options import ModelGroup, ModelRequirement, Settings, TargetSettings
from handrail.settings.setting import Flag, Shape
from handrail.settings.toml_file import Entry, SettingsFile, is_settings_file, read_settings_file


@dataclass(frozen=True, slots=True)
class Choices:
    flags: Given
    file: SettingsFile  # its entries include the command line's other targets
    spell: Callable[[Flag], str] = attrgetter("name")  # how one of `flags` was written, for messages

    @property
    def shared(self) -> Given:
        """The server's values, and those of a model that has none of its own."""
        return _merge(self.file.values, self.flags)

    def only_for(self, command: str) -> "Choices":
        """Without the file's settings for which the command has no flag."""
        return self.keeping(lambda flag: command in flag.commands)

    def keeping(self, applies: Callable[[Flag], bool]) -> "Choices":
        """Without the file's other settings."""

        def kept(values: Given) -> Given:
            return Given({name: value for name, value in values.items() if applies(FLAGS[name])})

        entries = tuple(replace(entry, values=kept(entry.values)) for entry in self.file.entries)
        return replace(self, file=SettingsFile(self.file.name, kept(self.file.values), entries))

    def settings(self) -> Settings:
        shared = self.shared
        shared_settings = model_settings(shared)
        targets = tuple(map(self._target, self.file.entries))
        owned = {name for target in targets for name in target.adapters}
        adapters = {name: source for name, source in shared["--lora"].items() if name not in owned}
        requirements = tuple(
            ModelRequirement(self._label(flag), flag.subject)
            for flag in FLAGS.values()
            if flag.subject and _asks_for_something(flag, shared)
        )
        return Settings(
            targets, shared_settings, adapters, triton_options(shared), requirements, shared["--ray"]
        )

    def _label(self, flag: Flag) -> str:
        return self.spell(flag) if flag.name in self.flags else f"{self.file.name}: {flag.key}"

    def _target(self, entry: Entry) -> TargetSettings:
        values = _merge(self.file.values, entry.values, self.flags)
        adapters = {name: values["--lora"][name] for name in entry.values["--lora"]}
        own_flags = (FLAGS[name] for name in entry.values)
        requirements = tuple(
            _own_requirement(flag, flag.subject, entry) for flag in own_flags if flag.subject
        )
        try:
            return TargetSettings(entry.target, model_settings(values), adapters, requirements, entry.origin)
        except HandrailError as error:
            raise HandrailError(f"{entry.origin}: {error.message}") from error


def read_choices(targets: Sequence[str], flags: Given) -> Choices:
    names = [target for target in targets if is_settings_file(target)]
    if len(names) > 1:
        raise HandrailError(f"Give one settings file; '{names[0]}' and '{names[1]}' are two.")
    file = read_settings_file(names[0]) if names else SettingsFile("", Given(), ())
    entries: list[Entry] = []
    for target in targets:
        entries += file.entries if target in names else [Entry(target, Given())]
    return Choices(flags, replace(file, entries=tuple(entries)))


def _merge(*layers: Given) -> Given:
    """A later layer wins. Tables are merged name by name, and anything else is replaced."""
    merged = Given()
    for layer in layers:
        for name in layer:
            merged.pop(FLAGS[name].stands_for or "", None)
        for name, value in layer.items():
            merged[name] = merged[name] | value if FLAGS[name].shape is Shape.PAIRS else value
    return merged


def _asks_for_something(flag: Flag, values: Given) -> bool:
    if flag.subject is ModelGroup.TRITON:
        return needs_triton_model(flag, values)
    return bool(values[flag.name] != Given()[flag.name])


def _own_requirement(flag: Flag, subject: ModelGroup, entry: Entry) -> ModelRequirement:
    """Code that opts out of acceleration may opt out of overlap too."""
    is_opting_out = subject is ModelGroup.ACCELERATED and not entry.values[flag.name]
    return ModelRequirement(flag.key, ModelGroup.CODE if is_opting_out else subject)
