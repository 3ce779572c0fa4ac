"""Masks personal data in a text. Nothing here knows of Handrail."""

import json
import re
from pathlib import Path


class EndpointHandler:
    def __init__(self, path=""):
        """Runs once, with this folder as `path`. A model's weights would be loaded here."""
        patterns = json.loads(Path(path, "patterns.json").read_text())
        self.patterns = {kind: re.compile(pattern) for kind, pattern in patterns.items()}

    def __call__(self, data):
        """Runs for each request. An exception becomes a 400 with its message."""
        text = data["inputs"]
        keep = data.get("parameters", {}).get("keep", [])
        if not isinstance(text, str):
            raise ValueError("inputs must be a text.")
        if unknown := [kind for kind in keep if kind not in self.patterns]:
            raise ValueError(f"keep takes {', '.join(self.patterns)}, not {unknown[0]}.")

        masked = 0
        for kind, pattern in self.patterns.items():
            if kind not in keep:
                text, count = pattern.subn(f"[{kind}]", text)
                masked += count
        return {"text": text, "masked": masked}
