"""Triton's kernels against torch's operations in float64."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.ops import prologues
from handrail.engine.ops.cuda.ops import TritonOps
from handrail.engine.ops.cuda.prologues import apply_prologue
from handrail.engine.ops.interface import (
    Activation,
    AttentionLayer,
    Heads,
    LayerNorm,
    LazyMatrices,
    LowRankPart,
    RmsNorm,
    Role,
    RowUpdate,
)
from handrail.engine.ops.reference import TorchOps


@pytest.fixture
def ops(device, dtype):
    return TritonOps(Weights.EXACT, "triton", device, dtype)


def assert_near(actual, expected, roundings):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = (actual.double().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < roundings * max(torch.finfo(actual.dtype).eps, 1e-6)


def make_norm(size):
    return RmsNorm(1 + torch.randn(size) / 4, 0.1)


def test_norms_and_activations(ops):
    rows = ops.place(torch.randn(3, 2100) * torch.tensor([[0.1], [3], [60]]))
    for prologue in (make_norm(2100), LayerNorm(*torch.randn(2, 2100), 0.1), *Activation):
        placed = prologues.place_prologue(prologue, ops.device, ops.dtype)
        widened = prologues.place_prologue(placed, torch.device("cpu"), torch.float64)
        assert_near(apply_prologue(placed, rows), prologues.apply_prologue(widened, rows.double().cpu()), 1)


def attend_whole(qkv, rotary, heads, layer, causal=True):
    """One sequence, by the definition."""
    counts = [heads.query_count, heads.kv_count, heads.kv_count]
    queries, keys, values = qkv.double().unflatten(1, (-1, heads.size)).split(counts, dim=1)
    turns = torch.complex(*rotary.double()[:, None].chunk(2, dim=2))

    def turn(vectors, norm):
        if norm is not None:
            vectors = norm.weight * vectors / (vectors.square().mean(2, keepdim=True) + norm.epsilon).sqrt()
        return torch.view_as_real(torch.complex(*vectors.chunk(2, dim=2)) * turns).flatten(2)

    group = heads.query_count // heads.kv_count
    keys, values = (one.repeat_interleave(group, 1) for one in (turn(keys, layer.key_norm), values))
    scores = torch.einsum("qhs,khs->hqk", turn(queries, layer.query_norm), keys) / heads.size**0.5
    if layer.soft_cap:
        scores = layer.soft_cap * (scores / layer.soft_cap).tanh()
    ages = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores.masked_fill_((ages < 0) & causal | (ages >= (layer.window or len(qkv))), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(qkv), 1)], dim=2)
    return torch.einsum("hqk,khs->qhs", scores.softmax(2)[..., : len(qkv)], values).flatten(1)


ATTENTIONS = {
    "plain": (Heads(4, 1, 128), lambda: AttentionLayer()),
    "odd heads": (Heads(6, 2, 12), lambda: AttentionLayer(40, make_norm(12), make_norm(12))),
    "caps and sinks": (Heads(1, 1, 256), lambda: AttentionLayer(70, soft_cap=2.0, sinks=torch.randn(1) + 2)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * ("sinks" in name)) for name in ATTENTIONS]
)
def test_attention_over_scattered_blocks_that_held_nan(ops, name):
    heads, layer = ATTENTIONS[name][0], ATTENTIONS[name][1]()
    # The tokens that each sequence has already, and those of the step.
    pieces = [(0, 1), (140, 1), (30, 7), (33, 70), (63, 1)]
    if ops.device.type == "cuda":
        pieces += [(2500, 1), (1000, 900), (0, 300), (3000, 64)]
    width, counts = (
        (heads.query_count + 2 * heads.kv_count) * heads.size,
        [blocks_for(sum(one)) for one in pieces],
    )
    cache = ops.kv_cache(heads, [layer], sum(counts))
    for memory in (*cache._keys, *cache._values):
        memory.fill_(torch.nan)
    tables = [one.tolist() for one in torch.randperm(sum(counts)).split(counts)]
    rows = [torch.randn(sum(one), width).to(ops.dtype) for one in pieces]
    angles = [7 * torch.rand(sum(one), heads.size // 2) for one in pieces]
    rotaries = [torch.cat([one.cos(), one.sin()], dim=1) for one in angles]
    expected = [attend_whole(*pair, heads, layer) for pair in zip(rows, rotaries, strict=True)]

    for spans in (
        [Span(0, start, table) for (start, _), table in zip(pieces, tables, strict=True)],
        [Span(*piece, table) for piece, table in zip(pieces, tables, strict=True)],
    ):
        qkv, rotary, wanted = (
            torch.cat([one[span.start : span.end] for one, span in zip(each, spans, strict=True)])
            for each in (rows, rotaries, expected)
        )
        assert_near(cache.attention(spans, rotary)(0, ops.place(qkv)), wanted, 2)
    if layer.query_norm:  # one kind is enough, as the interpreter is slow
        wholes = zip(rows, rotaries, pieces, strict=True)
        wanted = torch.cat([attend_whole(*one, heads, layer, False)[start:] for *one, (start, _) in wholes])
        assert_near(cache.attention(spans, rotary, causal=False)(0, ops.place(qkv)), wanted, 2)


@pytest.mark.parametrize(("borrows", "has_bias"), [(False, True), (True, False)])
def test_each_row_gets_its_own_adapter(device, dtype, borrows, has_bias):
    ops, exact = TritonOps(Weights.EXACT, "triton", device, dtype, borrows=borrows), TorchOps(Weights.EXACT)
    matrices = [(torch.randn(size, 300) / 17).to(dtype) for size in (100, 40)]
    bias, norm = torch.randn(140).to(dtype) if has_bias else None, make_norm(300)

    def part(first, outputs, rank):
        return LowRankPart(first, torch.randn(rank, 300) / 17, torch.randn(outputs, rank) / rank**0.5)

    spoilt = LowRankPart(0, torch.full((2, 300), torch.nan), torch.ones(140, 2))
    adapters = {
        (0, 1): ([part(100, 40, 3)], None, None),
        (1, 2): ([spoilt], None, None),
        (5, 20): ([part(0, 100, 70), part(100, 40, 8)], torch.randn(2, 140), None),
        (20, 22): ([], torch.randn(2, 140), make_norm(300)),
        (30, 35): ([part(0, 100, 16)], None, None),
    }
    rows, residual = torch.randn(35, 300).to(dtype), torch.randn(35, 140).to(dtype)
    for chosen, added in (({}, residual), (adapters, None), (adapters, residual)):
        results = []
        for own in (ops, exact):
            linear = own.joint_linear(LazyMatrices("", 140, 300, lambda: matrices), bias, norm, Role.DECODER)
            updates = [RowUpdate(linear.prepare_update(*given), *at) for at, given in chosen.items()]
            results.append(linear(own.place(rows), None if added is None else own.place(added), updates))
        sound = [0, *range(2, 35)]
        assert_near(results[0][sound], results[1][sound].double(), 3)
