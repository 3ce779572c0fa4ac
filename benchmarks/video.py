"""The request that the benchmarks make about a clip."""

import base64
from pathlib import Path
from typing import Any


def request_about(clip: Path, question: str) -> dict[str, Any]:
    video = {"type": "video", "data": base64.b64encode(clip.read_bytes()).decode()}
    content = [{"type": "text", "text": question}, video]
    return {"inputs": [{"role": "user", "content": content}], "parameters": {"max_new_tokens": 64}}
