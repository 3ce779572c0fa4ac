"""The ratios as an SVG bar chart, on a logarithmic scale, so that a loss looks as large as an equal win."""

from collections.abc import Iterator
from html import escape
from math import ceil, floor, log2

from benchmarks.peers.results import Outcome, Results

WIDTH, LEFT, RIGHT, TOP, PITCH = 900, 290, 690, 78, 22
WIN, LOSS, INK, FAINT = "#2a78b8", "#d1603d", "#24292f", "#d0d7de"


def as_svg(results: Results) -> str:
    bars = results.outcomes.values()
    marks = [1.0, 2.0, *(mark for one in bars for mark in (one.ratio, one.row.required) if mark)]
    powers = range(floor(log2(min(marks))), ceil(log2(max(marks))) + 1)
    bottom = TOP + PITCH * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 16}" role="img" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, "Handrail's speed over the fastest peer's", 'font-size="16" font-weight="bold"'),
        _text(16, 46, f"{results.machine}. A tick marks the target."),
    ]
    for power in powers:
        x = _place(2.0**power, powers)
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="{FAINT if power else INK}"/>')
        parts.append(_text(x, TOP - 6, f"{2.0**power:g}x", 'text-anchor="middle"'))
    for index, outcome in enumerate(bars):
        parts += _bar(outcome, TOP + PITCH * index, powers)
    return "\n".join([*parts, "</svg>\n"])


def _bar(outcome: Outcome, top: int, powers: range) -> Iterator[str]:
    yield _text(LEFT - 10, top + 15, outcome.row.title, 'text-anchor="end"')
    if (ratio := outcome.ratio) is None or outcome.rival is None:
        yield _text(RIGHT + 10, top + 15, "not measured")
        return
    start, end = _place(1, powers), _place(ratio, powers)
    colour = LOSS if ratio < 1 else WIN
    yield f'<path d="M{start:.1f} {top + 11}H{end:.1f}" stroke="{colour}" stroke-width="14"/>'
    if outcome.row.required:
        x = _place(outcome.row.required, powers)
        yield f'<path d="M{x:.1f} {top + 2}v18" stroke="{INK}" stroke-width="2"/>'
    yield _text(RIGHT + 10, top + 15, f"{ratio:.2f}x {outcome.rival.name}")


def _place(ratio: float, powers: range) -> float:
    return LEFT + (RIGHT - LEFT) * (log2(ratio) - powers[0]) / (len(powers) - 1)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'
