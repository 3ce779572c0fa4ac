"""Named tensors in KServe's wire layout, so that no process needs NumPy to pass one on."""

from dataclasses import dataclass

from handrail.core.codec import Buffer, record


@record
@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    datatype: str  # KServe's spelling: "FP32", "BYTES"
    shape: tuple[int, ...]
    data: Buffer  # row-major and little-endian; a BYTES element is a 4-byte length, then its bytes
