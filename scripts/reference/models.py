"""The supported architectures, from the engine's own definitions and the record of `make sweep`."""

import json
from pathlib import Path

from handrail.engine.models import has_fused_layers
from scripts.reference.markdown import paragraph, spans

_RECORD = Path(__file__).parents[2] / "tests/sweep/record.json"


def supported_models() -> str:
    record = json.loads(_RECORD.read_text())
    text, pictures = record["causal"], record["image-text"]
    fused = [name for name in sorted({*text, *pictures}) if has_fused_layers({"model_type": name})]

    def having(verdict: str, *kinds: dict[str, str]) -> list[str]:
        return sorted({name for kind in kinds for name in kind if kind[name] == verdict} - {*fused})

    lists = {
        "Fused layers": fused,
        "Text": having("engine", text),
        "Images and text": having("engine", pictures),
        "On the engine, but outside the test's tolerance": having("WRONG", text, pictures),
        "On the [fallback](#fallback)": having("fallback", text, pictures),
    }
    untested = having("not built", text, pictures)
    parts = [f"**{title}:** {spans(names)}." for title, names in lists.items() if names]
    parts.append(
        f"The test could not build {len(untested)} other types of transformers {record['transformers']}. "
        "For those, the self-test decides."
    )
    return "\n\n".join(map(paragraph, parts))
