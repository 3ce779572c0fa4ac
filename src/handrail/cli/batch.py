"""What `handrail run --input` shows while it works, and how it ends."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from time import monotonic

from handrail.app.batch.job import BatchJob, BatchProgress, run_batch
from handrail.cli import summary
from handrail.cli.status import showing_progress
from handrail.cli.terminal import is_terminal
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog
from handrail.logs.progress import step
from handrail.settings.options import Settings

_LOG_EVERY_S = 30  # where there is no terminal to show a status line


def answer_inputs(settings: Settings, job: BatchJob, write: Callable[[bytes], None]) -> None:
    has_terminal = is_terminal(sys.stderr)  # the display puts a pipe in its place
    with showing_progress(), ExitStack() as steps:
        shown, logged_s = None, monotonic()

        def on_ready(catalog: Catalog) -> None:
            nonlocal shown
            summary.show_models(catalog)
            shown = steps.enter_context(step("Answering"))

        def on_progress(progress: BatchProgress) -> None:
            nonlocal logged_s
            assert shown
            shown.note = _describe(progress) + _time_left(progress, monotonic() - shown.began_s)
            if not has_terminal and monotonic() - logged_s >= _LOG_EVERY_S:
                logged_s = monotonic()
                summary.say(f"{shown.note}.")

        progress = run_batch(settings, job, write, on_ready, on_progress)
    earlier = f" {progress.resumed:,} were done before this run." if progress.resumed else ""
    if progress.errors:
        raise HandrailError(f"{_describe(progress)}; see the lines that have an 'error'.{earlier}")
    summary.say(f"{_describe(progress)}.{earlier}")


def _describe(progress: BatchProgress) -> str:
    errors = f", {progress.errors:,} failed" if progress.errors else ""
    return f"{progress.done:,} of {progress.total:,} done{errors}"


def _time_left(progress: BatchProgress, elapsed_s: float) -> str:
    if not (fresh := progress.done - progress.resumed):
        return ""
    return f", {timedelta(seconds=round(elapsed_s * (progress.total - progress.done) / fresh))} left"
