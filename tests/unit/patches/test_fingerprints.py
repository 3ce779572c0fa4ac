"""The checksum by which --accelerate sees the edits that torch does not count."""

import pytest
import torch

from handrail.patches.accelerate.fingerprints import TensorFingerprint


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "cut",
    [
        lambda whole: whole[3:],
        lambda whole: whole[:9000].view(90, 100).T[1:, ::2],
        lambda whole: whole[1],
        lambda whole: whole[1:3],
    ],
    ids=["unaligned", "strided", "scalar", "short"],
)
def test_the_last_bit_of_any_one_value_is_seen(cut, device):
    tensor = cut(torch.randn(9001, device=device).bfloat16())
    tensors = [tensor, tensor, torch.empty(0, 3, device=device), torch.full([2], torch.nan, device=device)]
    fingerprint, bits = TensorFingerprint(tensors), tensor.data.view(torch.int16)
    places = torch.ones_like(tensor).nonzero().tolist()
    for place in map(tuple, places[:9] + places[::41] + places[-9:]):
        bits[place] ^= 1
        assert not fingerprint.matches(tensors)
        bits[place] ^= 1
        assert fingerprint.matches(tensors)


def swap(matrix, first, second):
    matrix[[first, second]] = matrix[[second, first]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda matrix: swap(matrix, 4, 5),
        lambda matrix: swap(matrix, 4, 4 + 4 * 1021),
        lambda matrix: swap(matrix.T, 1, 3),
        lambda matrix: matrix[:, 1::2].neg_(),
        lambda matrix: matrix[4500, 1:4:2].neg_(),
        lambda matrix: matrix[4500].copy_(matrix[4500].roll(2)),
    ],
    ids=["near rows", "far rows", "columns", "every second sign", "two signs", "within a row"],
)
def test_an_edit_that_keeps_the_sum_is_seen(edit):
    matrix = torch.randn(5000, 256)
    fingerprint = TensorFingerprint([matrix])
    edit(matrix.data)
    assert not fingerprint.is_intact
