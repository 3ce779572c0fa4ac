"""One question about a clip: Handrail's engine over HTTP against a SmolVLM2 handler called directly.

The handler is warmed up and pays for no server. Handrail is started anew for every round, and its first
request is the one timed, so nothing about the clip can be cached.
"""

import argparse
import base64
import runpy
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Sample, compare, served

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def request_about(clip: Path, question: str = "Describe this video.") -> dict[str, Any]:
    video = {"type": "video", "data": base64.b64encode(clip.read_bytes()).decode()}
    content = [{"type": "text", "text": question}, video]
    return {"inputs": [{"role": "user", "content": content}], "parameters": {"max_new_tokens": 64}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--handler", type=Path, required=True, help=f"a folder whose handler.py runs {MODEL}")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--target", type=float, default=1.5, help="the lowest ratio that passes")
    options = parser.parse_args()
    handler = runpy.run_path(str(options.handler / "handler.py"))["EndpointHandler"](str(options.handler))

    def call_handler() -> Sample:
        request = request_about(options.clip)
        started = time.perf_counter()
        transcript = handler(request)["generated_text"]
        return Sample(time.perf_counter() - started, transcript.rpartition("Assistant: ")[2])

    def ask_handrail() -> Sample:
        request = request_about(options.clip)
        with served(MODEL, "--weights", options.weights) as client:
            started = time.perf_counter()
            answer = client.post("/", json=request).raise_for_status().json()
            return Sample(time.perf_counter() - started, answer["generated_text"])

    call_handler()
    sys.exit(not compare(call_handler, ask_handrail, options.rounds, options.target))


if __name__ == "__main__":
    main()
