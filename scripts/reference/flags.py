"""The flags of `serve`, in the words and sections of its help."""

import re
from collections import defaultdict

from handrail.cli.help import SectionOption
from handrail.cli.serve import serve
from handrail.settings.declarations import SETTINGS, triton
from handrail.settings.options import ModelGroup
from scripts.reference.markdown import paragraph, spans, table

# A flag or a variable in a help text.
_CODE = re.compile(r"(?<![\w-])--[a-z-]+|\b[A-Z]+_[A-Z_]+\b|(?<= )\*(?= )")


def all_flags() -> str:
    sections = defaultdict(list)
    for option in serve.params:
        if isinstance(option, SectionOption) and not option.hidden:
            sections[option.section].append(_row(option))
    tables = [
        f"### {title}\n\n{table(('Flag', 'Default', 'Meaning'), rows)}" for title, rows in sections.items()
    ]
    ignored = (one.name for one in SETTINGS.values() if not one.help and one.applies_to is ModelGroup.TRITON)
    refused = (flag for flags in triton._REFUSED.values() for flag in flags)
    notes = (
        f"These are accepted and have no effect: {spans(ignored)}.",
        f"Flags that begin with these are refused, unless they turn the feature off: {spans(refused)}.",
    )
    return "\n\n".join([*tables, *map(paragraph, notes)])


def model_settings() -> str:
    keys = (setting.key for setting in SETTINGS.values() if setting.is_per_model)
    return paragraph(f"These settings may stand under a model: {spans(keys)}. All others are server-wide.")


def _row(option: SectionOption) -> tuple[str, str, str]:
    name, *other_names = option.opts
    usage = spans([f"{name} {option.metavar or ''}".strip(), *other_names])
    meaning = f"{option.help} Also from {option.envvar}." if option.envvar else str(option.help)
    return usage, _CODE.sub(r"`\g<0>`", str(option.show_default or "")), _CODE.sub(r"`\g<0>`", meaning)
