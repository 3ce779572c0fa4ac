"""The checksum by which --accelerate sees edits to a GPU's tensors."""

import pytest
import torch

from handrail.engine.ops.cuda import checksum
from handrail.engine.ops.cuda.checksum import Checksum


@pytest.mark.parametrize(
    ("first", "size"), [(0, 0), (1, 3), (5, 9), (0, 16), (1, 22), (3, 10_000), (8, 20_011)]
)
def test_each_byte_counts_and_none_beside_them(device, first, size, monkeypatch):
    monkeypatch.setattr(checksum, "_CHUNK_BYTES", 10_000)  # more than one block
    memory = torch.randint(256, (first + size + 9,), dtype=torch.uint8, device=device)
    read = Checksum([torch.zeros(5, dtype=torch.uint8, device=device), memory[first : first + size]]).read
    before, places = read(), range(len(memory))
    memory[:first] ^= 255
    memory[first + size :] ^= 255
    assert torch.equal(read(), before)
    inside = places[first : first + size]
    for place in {*inside[:9], *inside[-9:], *inside[8190::905]}:
        memory[place] ^= 1 << place % 8
        assert not torch.equal(read(), before), place
        memory[place] ^= 1 << place % 8


@pytest.mark.parametrize(
    "edit",
    [
        lambda matrix: matrix[:2].copy_(matrix[:2].flip(0)),
        lambda matrix: matrix[::8].copy_(matrix[::8].flip(0)),
        lambda matrix: matrix[:, 1:4:2].copy_(matrix[:, 1:4:2].flip(1)),
        lambda matrix: matrix[:, 1::2].neg_(),
        lambda matrix: matrix[9, 1:4:2].neg_(),
        lambda matrix: matrix[9].copy_(matrix[9].roll(2)),
    ],
    ids=["near rows", "rows a block apart", "columns", "every second sign", "two signs", "within a row"],
)
def test_an_edit_that_keeps_the_sum_is_seen(device, edit):
    matrix = torch.randn(16, 256, device=device)
    read = Checksum([matrix.flatten().view(torch.uint8)]).read
    before = read()
    edit(matrix)
    assert not torch.equal(read(), before)
