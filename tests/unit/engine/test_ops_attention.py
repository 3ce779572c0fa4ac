"""Attention on every instruction set that this CPU runs, against the torch ops."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from handrail.core.specs import Weights
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.ops import _kernels
from handrail.engine.ops.interface import AttentionLayer, Heads, RmsNorm
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.native_attention import Packing, RowParts, SequenceLayout
from handrail.engine.ops.reference import TorchOps

HEADS = [Heads(9, 3, 64), Heads(2, 2, 6), Heads(14, 1, 72), Heads(4, 2, 256)]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda weights=Weights.EXACT, threads=2: NativeOps(weights, request.param, threads)


def run_attention(ops, heads, sequences, steps, layer, poison=False):
    """sequences: (qkv, rotary) pairs. steps: how many tokens each sequence takes, step by step."""
    counts = [blocks_for(len(qkv)) for qkv, _ in sequences]
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]
    cache = ops.kv_cache(heads, [AttentionLayer(), layer], sum(counts))
    if poison:
        rows = 32 * sum(counts)
        attend = cache.attention([Span(0, rows, range(sum(counts)))], torch.ones(rows, heads.size))
        attend(1, torch.full((rows, sequences[0][0].shape[1]), torch.nan))
    results = [[] for _ in sequences]
    for lengths in steps:
        spans = {
            index: Span(sum(map(len, results[index])), length, tables[index])
            for index, length in enumerate(lengths)
            if length
        }
        qkv, rotary = (
            torch.cat([sequences[index][part][span.start : span.end] for index, span in spans.items()])
            for part in (0, 1)
        )
        mixed = cache.attention(list(spans.values()), rotary)(1, qkv)
        for index, rows in zip(spans, mixed.split([span.length for span in spans.values()]), strict=True):
            results[index].append(rows)
    return [torch.cat(parts) for parts in results]


def make_sequence(heads, length):
    angles = torch.rand(length, heads.size // 2) * 7
    qkv = 2 * torch.randn(length, (heads.query_count + 2 * heads.kv_count) * heads.size)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize(
    ("window", "normed"), [(None, False), (None, True), (1, False), (45, True), (260, False)]
)
def test_paged_attention_matches_torch_however_it_is_cut_up(native, heads, window, normed):
    norms = [RmsNorm(torch.randn(heads.size), epsilon) if normed else None for epsilon in (0.5, 2.0)]
    layer = AttentionLayer(window, *norms)
    sequences = [make_sequence(heads, length) for length in (530, 1, 40)]
    pieces = [(250, 0, 31), (7, 1, 1), (1, 0, 1), (271, 0, 7), (1, 0, 0)]
    expected = run_attention(TorchOps(Weights.EXACT), heads, sequences, pieces, layer)
    in_pieces = run_attention(native(), heads, sequences, pieces, layer, poison=True)
    for sequence, actual, wanted in zip(sequences, in_pieces, expected, strict=True):
        torch.testing.assert_close(actual, wanted, atol=5e-5, rtol=1e-5)
        assert torch.equal(
            actual, *run_attention(native(threads=1), heads, [sequence], [[len(actual)]], layer)
        )


@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (20, None), (20, 3.0)])
def test_a_span_may_attend_both_ways_within_its_window(native, window, soft_cap):
    heads, spans = Heads(2, 2, 16), [Span(0, 40, [2, 0, 3, 1]), Span(40, 70, [2, 0, 3, 1])]
    qkv, _ = make_sequence(heads, 110)
    queries, keys, values = qkv.view(110, 3, 2, 16).permute(1, 2, 0, 3)
    scores = queries @ keys.mT / 4
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    too_old = torch.arange(110)[:, None] - torch.arange(110) >= (window or 110)
    expected = (scores.masked_fill(too_old, -torch.inf).softmax(2) @ values).transpose(0, 1).flatten(1)
    for ops in (native(), TorchOps(Weights.EXACT)):
        cache = ops.kv_cache(heads, [AttentionLayer(window, soft_cap=soft_cap)], 4)
        cache.attention(spans[:1], None)(0, qkv[:40])
        actual = cache.attention(spans[1:], None, causal=False)(0, qkv[40:])
        torch.testing.assert_close(actual, expected[40:], atol=5e-5, rtol=1e-5)


def test_each_row_may_have_its_own_norms_over_heads(native):
    heads, lengths = HEADS[0], (5, 1)
    layers = [AttentionLayer(None, *(RmsNorm(torch.randn(heads.size), 0.5) for _ in "qk")) for _ in lengths]
    sequences = [make_sequence(heads, length) for length in lengths]
    counts = torch.tensor(lengths)
    by_row = [
        RmsNorm(torch.stack([norm.weight for norm in norms]).repeat_interleave(counts, dim=0), 0.5)
        for norms in ([one.query_norm for one in layers], [one.key_norm for one in layers])
    ]
    qkv, rotary = map(torch.cat, zip(*sequences, strict=True))
    for ops in (native(), TorchOps(Weights.EXACT)):
        cache = ops.kv_cache(heads, layers[1:], 2)
        attend = cache.attention(
            [Span(0, 5, [0]), Span(0, 1, [1])], rotary, {0: AttentionLayer(None, *by_row)}
        )
        for actual, sequence, layer in zip(attend(0, qkv).split(lengths), sequences, layers, strict=True):
            torch.testing.assert_close(actual, *run_attention(ops, heads, [sequence], [[len(actual)]], layer))


def rounding_ops(native, threads=2, values_in_word=2):
    """On every instruction set, and not only on those that choose it."""
    ops = native(Weights.INT8, threads)
    ops._packing = Packing(2, values_in_word)
    return ops


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("window", [None, 1, 45])
def test_a_16_bit_cache_is_close_to_torch_and_the_same_however_it_is_cut_up(native, heads, window):
    layer, sequences = AttentionLayer(window), [make_sequence(heads, length) for length in (300, 1, 40)]
    pieces = [(149, 0, 31), (7, 1, 1), (1, 0, 1), (142, 0, 7), (1, 0, 0)]
    expected = run_attention(TorchOps(Weights.EXACT), heads, sequences, pieces, layer)
    in_pieces = run_attention(rounding_ops(native), heads, sequences, pieces, layer, poison=True)
    for sequence, actual, wanted in zip(sequences, in_pieces, expected, strict=True):
        assert ((actual - wanted).norm(dim=1) < 2e-3 * wanted.norm(dim=1)).all()
        [whole] = run_attention(rounding_ops(native, 1), heads, [sequence], [[len(actual)]], layer)
        assert torch.equal(actual, whole)


@pytest.mark.parametrize(("heads", "window"), [*zip(HEADS, [None, 1, 45, None], strict=True)])
def test_values_in_bytes_are_close_to_torch_and_the_same_however_they_are_cut_up(native, heads, window):
    layer, sequences = AttentionLayer(window), [make_sequence(heads, 200)]
    pieces = [[149], [1], [2], [47], [1]]
    [wanted] = run_attention(TorchOps(Weights.EXACT), heads, sequences, pieces, layer)
    [actual] = run_attention(rounding_ops(native, 2, 4), heads, sequences, pieces, layer, poison=True)
    assert ((actual - wanted).norm(dim=1) < 0.02 * wanted.norm(dim=1)).all()
    assert torch.equal(actual, *run_attention(rounding_ops(native, 1, 4), heads, sequences, [[200]], layer))


@pytest.mark.parametrize("heads", HEADS)
def test_a_tower_in_bytes_is_close_to_torch_whatever_its_keys_have_in_common(native, heads):
    qkv = torch.randn(2, 150, heads.query_count + 2 * heads.kv_count, heads.size)
    qkv[:, :, heads.query_count : -heads.kv_count] += 30 * torch.randn(2, 1, heads.kv_count, heads.size)
    qkv = qkv.view(300, -1)
    wanted = TorchOps(Weights.EXACT).full_attention(heads, 150, 2)(0, qkv)
    actual = rounding_ops(native, 2, 4).full_attention(heads, 150, 2)(0, qkv)
    assert (actual - wanted).norm() < 0.02 * wanted.norm()
    assert torch.equal(actual[150:], rounding_ops(native, 1, 4).full_attention(heads, 150)(0, qkv[150:]))


def test_whole_tiles_match_lone_rows_at_the_limits_of_16_bits(native):
    """Only whole tiles may cross their products, which adds a query to a key and a weight to a value."""
    heads, length = Heads(1, 1, 4), 77
    qkv = torch.randint(-1, 2, (length, 3, 4)) * torch.rand(length, 3, 1)
    qkv[:40, :2] = 0  # equal weights
    rotary = torch.tensor([1.0, 1, 0, 0]).expand(length, -1).contiguous()
    cache = rounding_ops(native).kv_cache(heads, [AttentionLayer()], 3)
    for stale in cache._layers[0][:2]:
        torch.frombuffer(stale, dtype=torch.int16).fill_(32767)
    whole = cache.attention([Span(0, length, range(3))], rotary)(0, qkv.flatten(1))
    steps = [[1]] * length
    [alone] = run_attention(rounding_ops(native), heads, [(qkv.flatten(1), rotary)], steps, AttentionLayer())
    assert torch.equal(whole, alone)


@pytest.mark.parametrize("values_in_word", [2, 4])
def test_a_value_counts_whatever_its_size_and_a_nan_is_not_lost(native, values_in_word):
    attend = rounding_ops(native, 2, values_in_word).full_attention(Heads(1, 1, 8), 40)
    qkv = torch.zeros(40, 3, 8)
    qkv[:10, 2], qkv[10:20, 2] = 1e9, 1e-9
    torch.testing.assert_close(attend(0, qkv.flatten(1)), torch.full((40, 8), 2.5e8), atol=0, rtol=1e-3)
    for part in range(3):
        spoilt = qkv.clone()
        spoilt[0, part, 3] = torch.nan
        assert attend(0, spoilt.flatten(1))[0].isnan().all()


def test_the_largest_heads_match_torch(native):
    """One scale serves a whole head, so a 16-bit cache's error grows with the root of the size."""
    heads, layer, pieces = Heads(2, 1, 576), AttentionLayer(), [[139], [1]]
    sequences = [make_sequence(heads, 140)]
    [wanted] = run_attention(TorchOps(Weights.EXACT), heads, sequences, pieces, layer)
    for ops, error in ((native(), 1e-5), (rounding_ops(native), 3e-3)):
        [actual] = run_attention(ops, heads, sequences, pieces, layer, poison=True)
        assert ((actual - wanted).norm(dim=1) < error * wanted.norm(dim=1)).all()


@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(scale=0.02),
        AttentionLayer(70, scale=0.3, soft_cap=2.5),
        AttentionLayer(scale=0.2, soft_cap=1e4),
        AttentionLayer(70, scale=0.1, sinks=torch.tensor([-200, 1.0, 4.0, 200])),
    ],
    ids=["scale", "low cap", "high cap", "sinks"],
)
def test_scales_caps_and_sinks_match_transformers_however_it_is_cut_up(native, layer):
    heads, length = Heads(4, 2, 24), 150
    qkv = make_sequence(heads, length)[0]
    sequences = [(qkv, torch.tensor([1.0, 0]).repeat_interleave(12).expand(length, -1))]
    ages = torch.arange(length)[:, None] - torch.arange(length)
    mask = torch.where((ages >= 0) & (ages < (layer.window or length)), 0, -torch.inf)[None, None]
    expected, _ = (modeling_gemma2 if layer.sinks is None else modeling_gpt_oss).eager_attention_forward(
        SimpleNamespace(num_key_value_groups=2, training=False, sinks=layer.sinks),
        *qkv.view(1, length, 8, 24).transpose(1, 2).split([4, 2, 2], dim=1),
        mask,
        scaling=layer.scale,
        softcap=layer.soft_cap,
    )
    for ops, tolerance in ((native(), 2e-5), (rounding_ops(native), 5e-3)):
        [actual] = run_attention(ops, heads, sequences, [[40], [1], [108], [1]], layer, poison=True)
        torch.testing.assert_close(actual, expected[0].flatten(1), atol=tolerance, rtol=0)
        assert torch.equal(actual, *run_attention(ops, heads, sequences, [[length]], layer))


@pytest.mark.parametrize("size", [1, 7, 64])
@pytest.mark.parametrize("value", [0, -1e-6, 1e6])
def test_16_bit_sums_survive_equal_tokens_with_one_large_number(native, size, value):
    """Every query is parallel to every key, and every weight meets the largest value."""
    qkv = torch.zeros(300, 3, size)
    qkv[:, :, -1] = value
    mixed = rounding_ops(native).full_attention(Heads(1, 1, size), len(qkv))(0, qkv.flatten(1))
    torch.testing.assert_close(mixed, qkv[:, 2], atol=0, rtol=1e-3)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("length", [1, 33, 300])
def test_attention_to_all_rows_matches_torch(native, heads, length):
    qkv, _ = make_sequence(heads, length)
    expected = TorchOps(Weights.EXACT).full_attention(heads, len(qkv))(0, qkv)
    torch.testing.assert_close(
        native().full_attention(heads, len(qkv))(0, qkv), expected, atol=5e-5, rtol=1e-5
    )


def test_blocks_before_the_window_are_not_read(native):
    heads = Heads(2, 1, 8)
    qkv, rotary = make_sequence(heads, 400)
    qkv[:288] = torch.nan
    [mixed] = run_attention(native(), heads, [(qkv, rotary)], [[330], [70]], AttentionLayer(window=40))
    assert mixed[330:].isfinite().all()


def test_huge_scores_pick_one_value(native):
    heads = Heads(1, 1, 8)
    qkv = make_sequence(heads, 600)[0] * torch.tensor([1e4] * 16 + [1] * 8)
    best = (qkv[:, :8] @ qkv[:, 8:16].T).argmax(1)
    torch.testing.assert_close(native().full_attention(heads, len(qkv))(0, qkv), qkv[best, 16:])


def test_packings_that_do_not_fit_are_refused(native):
    ops = native()
    for packing, start, causal in [
        ((1, 2), 0, False),
        ((2, 3), 0, False),
        ((4, 4), 0, True),
        ((4, 4), 1, False),
    ]:
        ops._packing = Packing(*packing)
        cache = ops.kv_cache(Heads(1, 1, 2), [AttentionLayer()], 1)
        with pytest.raises(ValueError, match="do not fit"):
            cache.attention([Span(start, 3, [0])], None, causal=causal)(0, torch.ones(3, 6))


@pytest.mark.parametrize("packing", [(1, 1), (2, 2), (4, 4)])
def test_queries_attend_to_keys_that_an_earlier_call_stored(native, packing):
    ops, heads, qkv = native(), Heads(4, 2, 16), torch.randn(70, 128)
    ops._packing = Packing(*packing)
    whole = ops.kv_cache(heads, [AttentionLayer()], 3)
    expected = whole.attention([Span(0, 70, [0, 1, 2])], None, causal=False)(0, qkv)
    store, read = (
        ops.sequence_attention(heads, AttentionLayer(), causal=False, parts=parts)
        for parts in (RowParts.KEYS_AND_VALUES, RowParts.QUERIES)
    )
    layout, blocks = SequenceLayout.of([70], [70]), memoryview(bytearray(3 * store.block_bytes))
    queries, rest, result = qkv[:5, :64].contiguous(), qkv[:, 64:].contiguous(), torch.empty(5, 64)
    ops.run_tasks((store.describe(layout, blocks, rest.numpy(), result[:0].numpy()),))
    ops.run_tasks((read.describe(layout.read_by(5, 70), blocks, queries.numpy(), result.numpy()),))
    assert torch.equal(result, expected[:5])


@pytest.mark.parametrize(("size", "packing"), [(32, 2), (32, 4), (64, 2), (64, 4)])
def test_heads_of_the_commonest_sizes_get_the_bits_of_the_general_code(native, size, packing):
    """A rotation by no angle changes no number, but takes the general code."""
    ops, qkv = native(), torch.randn(45, 6 * size)
    ops._packing = Packing(packing, packing)
    cache, spans = ops.kv_cache(Heads(2, 2, size), [AttentionLayer()], 2), [Span(0, 45, [1, 0])]
    unturned = (torch.arange(size) < size // 2).float().repeat(45, 1)
    assert torch.equal(*(cache.attention(spans, one, causal=False)(0, qkv) for one in (None, unturned)))


def test_a_distance_bias_follows_a_sequence_through_the_cache(native):
    qkv, table = torch.randn(150, 3, 2, 8), torch.randn(2, 21)
    distances = torch.arange(150) - torch.arange(150)[:, None]
    bias = table[:, distances.clamp(-10, 10) + 10].masked_fill(distances > 0, -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), bias)
    cache = native().kv_cache(Heads(2, 2, 8), [AttentionLayer(distance_bias=table)], 5)
    spans = [Span(0, 140, range(5)), Span(140, 10, range(5))]
    parts = [cache.attention([one], None)(0, qkv[one.start : one.end].flatten(1)) for one in spans]
    torch.testing.assert_close(torch.cat(parts), expected.transpose(0, 1).flatten(1))


def test_spans_that_do_not_fit_are_refused(native):
    cache = native().kv_cache(Heads(1, 1, 2), [AttentionLayer()], 2)
    for span in [Span(0, 3, [2]), Span(0, 3, [-1]), Span(30, 3, [0]), Span(0, 4, [0]), Span(-1, 3, [0])]:
        with pytest.raises(ValueError, match="do not fit"):
            cache.attention([span], torch.ones(3, 2))(0, torch.ones(3, 6))


@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(window=0),
        AttentionLayer(key_norm=RmsNorm(torch.ones(3), 0.1)),
        AttentionLayer(soft_cap=-1),
        AttentionLayer(sinks=torch.ones(2)),
    ],
)
def test_layers_that_do_not_fit_are_refused(native, layer):
    cache = native().kv_cache(Heads(1, 1, 2), [layer], 1)
    with pytest.raises(ValueError, match="do not fit"):
        cache.attention([Span(0, 3, [0])], torch.ones(3, 2))(0, torch.ones(3, 6))
