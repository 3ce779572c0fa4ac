"""A handler as its author might write it, with three models. `benchmarks.accelerate` serves it."""

from typing import Any

from sentence_transformers import SentenceTransformer
from transformers import pipeline


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        self.classify = pipeline(
            "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )
        self.transcribe: Any = pipeline("automatic-speech-recognition", "openai/whisper-base")

    def __call__(self, data: dict[str, Any]) -> Any:
        inputs = data["inputs"]
        if isinstance(inputs, bytes):
            return self.transcribe(inputs)["text"]
        if isinstance(inputs, list):
            return self.embedder.encode(inputs).tolist()
        return [one["score"] for one in self.classify(inputs, top_k=None)]
