"""The results as Markdown."""

from collections.abc import Iterator

from benchmarks.peers.results import Outcome, Results, Series
from benchmarks.peers.rows import OURS, Cost

_COLUMNS = ("Work", "Unit", OURS, "Fastest peer", "Ratio", "Required", "Share of the ceiling", "Other peers")


def as_markdown(results: Results) -> str:
    outcomes = list(results.outcomes.values())
    table = [_COLUMNS, ("---",) * len(_COLUMNS), *(_cells(one, results.ceilings) for one in outcomes)]
    rounds = " or ".join(map(str, sorted({one.rounds for one in outcomes})))
    paragraphs = [
        f"{results.machine}. {_describe_ceilings(results.ceilings)}",
        f"Versions: {_versions(outcomes)}.",
        f"Medians of {rounds} interleaved rounds, with the lowest and highest in brackets. "
        "Each peer is shown with the fastest of the settings that were tried.",
        "\n".join(f"| {' | '.join(cells)} |" for cells in table),
        "\n".join(_absences(outcomes)),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _cells(outcome: Outcome, ceilings: Cost | None) -> tuple[str, ...]:
    row, ours, rival = outcome.row, outcome.best.get(OURS), outcome.rival
    others = [one for one in outcome.best.values() if one not in (ours, rival)]
    required = "" if row.required is None else f"{row.required:g}x"
    if required and outcome.ratio is not None:
        required += ", **missed**" if outcome.falls_short else ", met"
    return (
        row.title,
        row.unit,
        _figure(ours) if ours else "not measured",
        f"{_figure(rival)} {rival.name}{rival.setting and ', '}{rival.setting}" if rival else "not measured",
        _ratio(outcome, ours, rival) if ours and rival else "",
        required,
        _share(outcome.speed(ours.median), outcome.cost, ceilings) if ours else "",
        "; ".join(f"{one.name} {_number(one.median)}" for one in others),
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _figure(series: Series) -> str:
    return f"{_number(series.median)} ({_number(min(series.values))} to {_number(max(series.values))})"


def _ratio(outcome: Outcome, ours: Series, rival: Series) -> str:
    pairs = zip(ours.values, rival.values, strict=True)
    ratios = [outcome.speed(own) / outcome.speed(theirs) for own, theirs in pairs]
    return f"{outcome.ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _share(units_a_second: float, cost: Cost | None, ceilings: Cost | None) -> str:
    """Of whichever ceiling is nearer."""
    if cost is None or ceilings is None:
        return ""
    reading = cost.bytes_read / ceilings.bytes_read
    computing = cost.integer_operations / ceilings.integer_operations
    computing += cost.float_operations / ceilings.float_operations
    seconds, name = max((reading, "bandwidth"), (computing, "arithmetic"))
    return f"{seconds * units_a_second:.0%} of {name}"


def _describe_ceilings(ceilings: Cost | None) -> str:
    if ceilings is None:
        return "Its ceilings were not measured."
    return (
        f"Its ceilings are {ceilings.bytes_read / 1e9:.0f} GB/s from memory, "
        f"{ceilings.integer_operations / 1e9:,.0f} GOP/s in 8 bits "
        f"and {ceilings.float_operations / 1e9:,.0f} GFLOP/s in float32."
    )


def _versions(outcomes: list[Outcome]) -> str:
    named = {
        f"{series.name} {reading.version}"
        for outcome in outcomes
        for series in outcome.series
        for reading in series.readings
        if reading.version
    }
    return "; ".join(sorted(named, key=str.lower))


def _absences(outcomes: list[Outcome]) -> Iterator[str]:
    rows: dict[tuple[str, str], list[str]] = {}
    for outcome in outcomes:
        for absence in outcome.missing.items():
            rows.setdefault(absence, []).append(f"`{outcome.row.key}`")
    for (name, reason), keys in rows.items():
        yield f"- {name} is missing from {', '.join(keys)}: {reason}"
