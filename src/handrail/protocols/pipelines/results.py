"""A model's vectors and scores, made ready for JSON."""

import base64

import msgspec

from handrail.core.events import Embeddings, Scores
from handrail.protocols.offload import offload


async def encode_vectors(result: Embeddings, *, as_base64: bool = False) -> list[msgspec.Raw]:
    return await offload(len(result.vectors), _encode_rows, result, as_base64)


def _encode_rows(result: Embeddings, as_base64: bool) -> list[msgspec.Raw]:
    values, width = memoryview(result.vectors).cast("f"), result.dimensions
    rows = (values[at : at + width] for at in range(0, len(values), width))
    vectors = (base64.b64encode(row).decode() if as_base64 else row.tolist() for row in rows)
    return [msgspec.Raw(msgspec.json.encode(vector)) for vector in vectors]


def read_scores(result: Scores) -> list[float]:
    """[inputs * labels]"""
    return list(memoryview(result.values).cast("f"))


def best_first(scores: list[float]) -> list[tuple[int, float]]:
    """Each with its index. Equal ones keep their order."""
    return sorted(enumerate(scores), key=lambda entry: -entry[1])
