"""Measures Qwen3-8B's shape in bfloat16 on a GPU of 80 GB, with random weights and no network.

The job for the engine and for transformers is 1 or 64 distinct prompts of 512 tokens, which arrive together
and get 128 greedy tokens each. A handler samples 64 tokens for each prompt of 32 words. Warming up and
compiling are not timed. The exit status is 1 if a row that is not a peer's fails, or a requirement is missed.
"""

import argparse
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu.rows import GROUPS, Group, describe_targets, reached
from benchmarks.gpu.workers import Worker, choose_context
from benchmarks.gpu.workload import REAL, TOY, Figures, Settings

_SHARED_CACHE_BYTES = 8 * 2**30  # it holds the job, and leaves room for the peers that are compiling


def _parse() -> argparse.Namespace:
    listing = "\n".join(f"  {group.name}: {' '.join(group.rows)}" for group in GROUPS)
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog=f"groups and their rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a row or a group; by default, all")
    parser.add_argument("--toy", action="store_true", help="a tiny model on the CPU; no target counts")
    parser.add_argument("--output", type=Path, metavar="FILE", help="JSON, written again after every row")
    parser.add_argument(
        "--profile", action="store_true", help="also list the kernels that take the most time"
    )
    own = Path(__file__).with_name("lora_handler")
    parser.add_argument("--handler", type=Path, default=own, metavar="FOLDER", help="it loads a PEFT adapter")
    parser.add_argument("--base-id", default="Qwen/Qwen3-8B", help="the base model that it names")
    parser.add_argument("--limit", type=float, default=150, help="seconds for each stage of a row")
    options = parser.parse_args()
    if unknown := set(options.rows) - {name for group in GROUPS for name in (group.name, *group.rows)}:
        parser.error(f"there is no row called {min(unknown)}")
    if not (options.handler / "handler.py").is_file():
        parser.error(f"{options.handler} has no handler.py")
    return options


def _choose_rows(names: list[str], *, profiles: bool) -> tuple[str, ...]:
    rows = {row for group in GROUPS for row in group.rows if not names or {row, group.name} & set(names)}
    if not (profiles or "profile" in names):
        rows.discard("profile")
    if profiles:
        rows.add("profile")
    if "prefill" in rows:
        rows.add("ceilings")
    return tuple(row for group in GROUPS for row in group.rows if row in rows)


def _measure(settings: Settings, limit_s: float, stack: ExitStack) -> Iterator[tuple[str, Figures]]:
    groups = [group for group in GROUPS if group.rows.keys() & settings.rows]
    context = choose_context({group.module for group in groups}, settings.size.device)
    workers: dict[Group, Worker] = {}
    for group in groups:
        workers[group] = stack.enter_context(closing(Worker(group.module, context)))
        if group.head_start:
            workers[group].begin(group.head_start[0], settings, *group.head_start[1:])
    for group in groups:
        worker: Worker | None = workers.pop(group)
        for row in filter(settings.rows.__contains__, group.rows):
            function, *arguments = group.rows[row]
            worker = worker or stack.enter_context(closing(Worker(group.module, context)))
            try:
                worker.prepare(limit_s, function, settings, *arguments)
                figures = worker.measure(limit_s, workers.values())
            except (Exception, SystemExit) as error:
                traceback.print_exception(error.__cause__ or error, limit=0)
                late = isinstance(error, TimeoutError)
                figures = {"error": f"it took over {limit_s:g} s" if late else repr(error)[:300]}
                if late or group.computes:
                    worker.close()
                    worker = None
            yield row, figures
        if worker:
            worker.close()


def _describe(figures: Figures) -> str:
    parts = []
    for name, value in figures.items():
        if isinstance(value, float):
            parts.append(f"{name} {value:,.{0 if value >= 1000 else 3 if value < 10 else 1}f}")
        elif isinstance(value, str):
            parts.append(f"\n  {name}: {value}" if "\n" in value else f"{name}: {value}")
    return "  ".join(parts)


def main() -> None:
    options, started = _parse(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every worker might compile transformers again
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")  # on a GPU, transformers fetches kernels
    rows = _choose_rows(options.rows, profiles=options.profile)
    cache_bytes = _SHARED_CACHE_BYTES if any(row.startswith("compiled") for row in rows) else None
    results: dict[str, Figures] = {}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        size = TOY if options.toy else REAL
        settings = Settings(size, rows, Path(folder), options.handler, options.base_id, cache_bytes)
        for row, figures in _measure(settings, options.limit, stack):
            results[row] = figures
            print(f"{time.monotonic() - started:4.0f} s  {row:19} {_describe(figures)}", flush=True)
            if options.output:
                options.output.write_text(json.dumps(results))
    print("", *describe_targets(results), sep="\n")
    own = (row for group in GROUPS if group.name != "peers" for row in group.rows)
    has_failed = any("error" in results.get(row, {}) for row in own)
    is_short = not all(target.reaches(value, target.required) for target, value in reached(results))
    sys.exit(has_failed or (is_short and not options.toy))


if __name__ == "__main__":
    main()
