"""Tells whether tensors have changed, without reading them whole."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_SAMPLED_VALUES = 32


class Imprint:
    """Addresses and torch's counts of edits, and a sample of values for the edits that torch does not count.

    It keeps the tensors' memory alive, so a replacement can never turn up at the same address.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._stamps = _stamp(tensors)
        self._aliases = [tensor.detach() for tensor in tensors]  # these share the counts
        self._probes = [_probe(tensor.data) for tensor in tensors]
        self._sample = self._read_sample()

    @property
    def is_intact(self) -> bool:
        """Whether the memory holds what it did, whoever uses it now."""
        return self.matches(self._aliases)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return _stamp(tensors) == self._stamps and torch.equal(self._read_sample(), self._sample)

    def meets(self, tensors: Iterable[Tensor]) -> bool:
        """Whether any of these is still where one of its tensors was."""
        addresses = {alias.data_ptr() for alias in self._aliases}
        return any(tensor.data_ptr() in addresses for tensor in tensors)

    def _read_sample(self) -> Tensor:
        return torch.cat(self._probes).view(torch.uint8)  # as bytes, in which NaN equals itself


def _stamp(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [
        (one.data_ptr(), None if one.is_inference() else one._version, one.dtype, one.shape, one.stride())
        for one in tensors
    ]


def _probe(tensor: Tensor) -> Tensor:
    while tensor.dim() > 1 and not tensor.is_contiguous():
        tensor = tensor[0]
    flat = tensor.view(-1)
    # An odd step does not keep to a few columns.
    return flat[:: len(flat) // _SAMPLED_VALUES | 1][:_SAMPLED_VALUES]
