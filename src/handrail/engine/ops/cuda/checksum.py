"""A checksum of any number of tensors in one launch, which reads each byte once.

Each 64-bit word is scrambled with its position, one to one, and a chunk's results are summed. So an edit
within one word always shows, and any other unless the sums agree by a chance of about 2**-64.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from handrail.engine.ops.devices import upload

_CHUNK_BYTES = 2**18  # for one program
_BLOCK_WORDS = 1024


class Checksum:
    def __init__(self, regions: Sequence[Tensor]) -> None:
        """regions: uint8 [bytes], on one device. They must stay at their addresses."""
        self._regions = regions
        chunks = []
        for region in regions:
            starts = np.arange(0, len(region), _CHUNK_BYTES, dtype=np.int64)
            chunks.append(
                np.stack([region.data_ptr() + starts, (len(region) - starts).clip(max=_CHUNK_BYTES)], 1)
            )
        self._chunks = upload(np.concatenate(chunks), regions[0].device)  # [chunks, address and size]

    def read(self) -> Tensor:
        sums = self._chunks.new_empty(len(self._chunks))
        with torch.cuda.device_of(sums):
            _sum_chunks[(len(sums),)](self._chunks, sums, block=_BLOCK_WORDS)
        return sums


@triton.jit
def _sum_chunks(chunks: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    chunk = tl.program_id(0)
    address = tl.load(chunks + 2 * chunk)
    size = tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    head = tl.minimum((-address & 7).to(tl.int32), size)  # bytes before the first aligned word
    count = (size - head) // 8
    words = (address + head).to(tl.pointer_type(tl.uint64))
    total = tl.zeros([block], tl.uint64)
    first = 0
    while first < count:
        places = first + tl.arange(0, block)
        total += _scramble(tl.load(words + places, mask=places < count, other=0), places)
        first += block
    # Up to seven bytes on either side of the words.
    edge = tl.arange(0, 16)
    offsets = tl.where(edge < head, edge, edge + 8 * count)
    loose = tl.load(address.to(tl.pointer_type(tl.uint8)) + offsets, mask=offsets < size, other=0)
    edges = _scramble(loose.to(tl.uint64), edge + (1 << 30))
    tl.store(
        sums + chunk, tl.sum(total).to(tl.int64, bitcast=True) ^ tl.sum(edges).to(tl.int64, bitcast=True)
    )


@triton.jit
def _scramble(words: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Pelle Evensen's Moremur mixer, after a step of the golden ratio for each place."""
    mixed = words + places.to(tl.uint64) * 0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 27)) * 0x3C79AC492BA7B653
    mixed = (mixed ^ (mixed >> 33)) * 0x1C69B3F74AC4AE35
    return mixed ^ (mixed >> 27)
