"""Runs Handrail and each installed peer in turn, on the same work, and prints a table in Markdown.

Every side gets as many threads as this process has CPUs; narrow them with taskset. Progress goes to standard
error. The exit status is 1 if a chosen row has no ratio, or one below the required.
"""

import argparse
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.harness import describe_processor
from benchmarks.peers import families, hosting, speculation, text, video_shape, vision
from benchmarks.peers.ceilings import measure_ceilings
from benchmarks.peers.chart import as_svg
from benchmarks.peers.report import as_markdown
from benchmarks.peers.results import Results, read_results
from benchmarks.peers.rounds import run_row
from benchmarks.peers.rows import Inputs

GROUPS = (
    *hosting.groups(),
    *text.groups(),
    *families.groups(),
    *vision.groups(),
    *video_shape.groups(),
    *speculation.groups(),
)
KEYS = [row.key for group in GROUPS for row in group.rows]


def choose_rows(patterns: str) -> list[str]:
    for pattern in patterns.split(","):
        if not any(fnmatch(key, pattern) for key in KEYS):
            raise argparse.ArgumentTypeError(f"no row matches '{pattern}'; --help lists them")
    return [key for key in KEYS if any(fnmatch(key, pattern) for pattern in patterns.split(","))]


def positive(word: str) -> int:
    if (number := int(word)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def existing(word: str) -> Path:
    if not Path(word).exists():
        raise argparse.ArgumentTypeError(f"{word} does not exist")
    return Path(word).resolve()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers", description=__doc__, epilog=f"Rows: {', '.join(KEYS)}"
    )
    add = parser.add_argument
    add("--peers", type=existing, required=True, metavar="FOLDER", help="as given to install_peers.sh")
    add("--only", type=choose_rows, default=KEYS, metavar="ROWS", help="such as 'echo-*,decode1-135m-int8'")
    add("--rounds", type=positive, default=3)
    add("--seconds", type=positive, default=2, help="of load on a server in each round")
    add("--clip", type=existing, help="for the video rows")
    add("--video-handler", type=existing, metavar="FOLDER", help="whose handler.py runs SmolVLM2-256M")
    add("--results", type=Path, metavar="JSON", help="its other rows are kept; default: FOLDER/results.json")
    add("--resume", action="store_true", help="skip the rows that the results already hold")
    add("--report", action="store_true", help="measure nothing: only print, and draw, the saved results")
    add("--chart", type=Path, metavar="SVG", help="draw the chosen rows")
    options = parser.parse_args()
    options.results = options.results or options.peers / "results.json"
    if options.report and not options.results.exists():
        parser.error(f"{options.results} does not exist")
    return options


def open_results(file: Path) -> Results:
    saved = read_results(file) if file.exists() else Results(describe_processor(), None, {})
    if saved.machine != describe_processor():
        sys.exit(f"{file} is from another machine ({saved.machine}); name another with --results.")
    return replace(saved, ceilings=measure_ceilings(saved.ceilings))


def measure(options: argparse.Namespace, results: Results) -> None:
    inputs = Inputs(options.peers, options.clip, options.video_handler, options.seconds)
    done = {key for key, one in results.outcomes.items() if options.resume and one.ratio is not None}
    for group in GROUPS:
        if rows := [row for row in group.rows if row.key in options.only and row.key not in done]:
            with ExitStack() as stack:
                line_up = group.open(inputs, stack)
                for row in rows:
                    results.outcomes[row.key] = outcome = run_row(row, line_up(row), options.rounds)
                    results.save(options.results)
                    print(f"{row.key} took {outcome.seconds:.0f} s", file=sys.stderr)


def main() -> None:
    options = parse_options()
    results = read_results(options.results) if options.report else open_results(options.results)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not options.report:
            measure(options, results)
    except KeyboardInterrupt:
        print("Cut short; --resume continues.", file=sys.stderr)
    shown = {key: results.outcomes[key] for key in options.only if key in results.outcomes}
    if not shown:
        sys.exit("None of the chosen rows has been measured.")
    print(as_markdown(replace(results, outcomes=shown)))
    if unmeasured := [f"`{key}`" for key in options.only if key not in shown]:
        print(f"\nNot run: {', '.join(unmeasured)}.")
    if options.chart:
        options.chart.write_text(as_svg(replace(results, outcomes=shown)))
    sys.exit(bool(unmeasured) or any(outcome.falls_short for outcome in shown.values()))


if __name__ == "__main__":
    main()
