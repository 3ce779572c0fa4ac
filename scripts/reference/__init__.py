"""Fills the parts of docs/reference/ that come from the code. `make reference` runs it.

A page marks such a part with `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from scripts.reference import flags, limits, models

PAGES = sorted((Path(__file__).parents[2] / "docs/reference").glob("*.md"))
SECTIONS = {
    "flags": flags.all_flags,
    "model-settings": flags.model_settings,
    "request-limits": limits.request_limits,
    "connection-limits": limits.connection_limits,
    "models": models.supported_models,
}
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerate(page: str) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{SECTIONS[found[2]]()}\n\n{found[3]}", page)
