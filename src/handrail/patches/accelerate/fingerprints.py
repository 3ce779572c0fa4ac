"""Tells whether tensors have changed, by whatever means.

torch does not count an edit through `.data`, NumPy or a storage, so every byte is read. That takes less
time than one token does on transformers, and on a GPU it waits for the device once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from handrail.engine.ops.devices import triton_problem

_WORD_BYTES = 8
_ROW_WORDS = 1021  # a prime, so that the checksum's rows and columns do not line up with a matrix's
_CPU_BLOCK_ROWS = 512  # 4 MiB, which the second sum finds in the cache


class TensorFingerprint:
    """Addresses, torch's counts of edits, and a checksum of the values.

    It keeps the tensors' memory alive, so a replacement can never turn up at the same address.
    """

    def __init__(self, tensors: Sequence[Tensor], unread: Sequence[Tensor] = ()) -> None:
        """The checksum leaves out the values of `unread`."""
        self._stamps = _stamp(tensors)
        self._aliases = [tensor.detach() for tensor in tensors]  # these share the counts
        distinct = dict(zip(self._stamps, tensors, strict=True))  # tied weights come twice
        for stamp in _stamp(unread):
            distinct.pop(stamp, None)
        self._read_checksum = _prepare_checksum([_bytes_of(tensor.data) for tensor in distinct.values()])
        self._checksum = self._read_checksum()

    @property
    def is_intact(self) -> bool:
        """Whether the memory holds what it did, whoever uses it now."""
        return self.matches(self._aliases)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return _stamp(tensors) == self._stamps and torch.equal(self._read_checksum(), self._checksum)

    def meets(self, tensors: Iterable[Tensor]) -> bool:
        """Whether any of these is still where one of its tensors was."""
        addresses = {alias.data_ptr() for alias in self._aliases}
        return any(tensor.data_ptr() in addresses for tensor in tensors)


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first value to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1]).view(torch.uint8)


def _prepare_checksum(regions: list[Tensor]) -> Callable[[], Tensor]:
    device, *others = {region.device for region in regions}
    if device.type == "cuda" and not others and triton_problem(device) is None:
        from handrail.engine.ops.cuda.checksum import Checksum

        return Checksum(regions).read
    grids = [_ChecksumGrid(region) for region in regions]
    return lambda: torch.cat([part.to(regions[0].device) for grid in grids for part in grid.read()])


class _ChecksumGrid:
    """A tensor's memory as rows of 64-bit integers, and the bytes before and after those.

    Integer sums are exact. To leave them all as they were, an edit would have to cancel out in every row and
    in every column, which one value, a swap or a permutation of a matrix's rows does not.
    """

    def __init__(self, data: Tensor) -> None:
        start, row_bytes = -int(data.storage_offset()) % _WORD_BYTES, _ROW_WORDS * _WORD_BYTES
        rows = max(len(data) - start, 0) // row_bytes
        end = start + rows * row_bytes
        self._edges = [edge for edge in (data[:start], data[end:]) if len(edge)]
        self._blocks: Sequence[Tensor] = ()
        if rows:
            words = data[start:end].view(torch.int64).view(rows, _ROW_WORDS)
            self._blocks = words.split(_CPU_BLOCK_ROWS if data.is_cpu else rows)

    def read(self) -> Iterator[Tensor]:
        """As bytes, in which NaN equals itself."""
        yield from self._edges
        columns = None
        for block in self._blocks:
            yield block.sum(1).view(torch.uint8)
            columns = block.sum(0) if columns is None else columns.add_(block.sum(0))
        if columns is not None:
            yield columns.view(torch.uint8)


def _stamp(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [
        (one.data_ptr(), None if one.is_inference() else one._version, one.dtype, one.shape, one.stride())
        for one in tensors
    ]
