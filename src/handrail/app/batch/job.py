"""`handrail run --input`: answers the inputs that its output does not have yet."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.app.background import BackgroundLoop
from handrail.app.batch.identity import identify_model
from handrail.app.batch.inputs import BatchInputs
from handrail.app.batch.requests import BatchRequests
from handrail.app.batch.results import ResultFile, render_result
from handrail.app.batch.window import OPEN_BODIES, OPEN_FILES, answer_all
from handrail.app.manager import plan_manager
from handrail.app.run import choose_model
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog
from handrail.settings.options import Settings

_MOST_NAMED = 10
_STANDARD_OUTPUT = Path("/dev/stdout")  # a shell may have sent it to a file among the inputs


@dataclass(frozen=True, slots=True)
class BatchJob:
    input: str
    output: Path | None
    options: dict[str, Any]  # the prompt and max_new_tokens, if given
    concurrency: int | None


@dataclass(slots=True)
class BatchProgress:
    total: int = 0
    done: int = 0  # these two include the lines of earlier runs
    errors: int = 0
    resumed: int = 0


def run_batch(
    settings: Settings,
    job: BatchJob,
    write: Callable[[bytes], None],
    on_ready: Callable[[Catalog], None],
    on_progress: Callable[[BatchProgress], None],
) -> BatchProgress:
    """With no output file, the lines go to `write`. No model is loaded if nothing is left to do."""
    limit, results = settings.limits.max_body_bytes, None
    with ExitStack() as stack:
        inputs = BatchInputs(job.input, limit, excluded=job.output or _STANDARD_OUTPUT)
        stack.callback(inputs.close)
        manager = plan_manager(settings, print_to_stderr=True)
        model = manager.catalog.find(choose_model(manager.catalog)).info
        requests = BatchRequests(manager, model, settings.limits, job.options, limit)
        requests.check(are_lines=inputs.are_lines)
        identity = [identify_model(one) for name, one in manager.first_targets.items() if name == model.name]
        shared = json.dumps([model.name, identity, job.options], sort_keys=True).encode()
        if job.output:
            results = stack.enter_context(closing(ResultFile(job.output)))
        progress = _compare(job, inputs, results, shared)
        if results:
            results.repair()
            write = results.write
        if progress.done == progress.total:
            return progress
        (loop := stack.enter_context(closing(BackgroundLoop(manager)))).start()
        on_ready(manager.catalog)
        on_progress(progress)
        # A file's digest is taken before it is sent, so an edit in between is noticed by the next run.
        left = ((one, one.digest(shared)) for one in inputs if not (results and results.find(one.source)))
        most_open = job.concurrency or (OPEN_BODIES if inputs.are_lines else OPEN_FILES)
        outcomes = answer_all(loop, model, left, lambda pair: requests.for_input(pair[0]), most_open)
        with closing(outcomes):
            for (given, digest), outcome in outcomes:
                write(render_result({"source": given.source, **outcome, "request": digest}))
                progress.done += 1
                progress.errors += "error" in outcome
                on_progress(progress)
        return progress


def _compare(job: BatchJob, inputs: BatchInputs, results: ResultFile | None, shared: bytes) -> BatchProgress:
    """Refuses an output whose answers would pass for those to other requests."""
    progress, stale_count, stale_names = BatchProgress(), 0, ""
    for given in inputs:
        progress.total += 1
        if results and (earlier := results.find(given.source)):
            progress.done = progress.resumed = progress.done + 1
            progress.errors += earlier.has_failed
            if earlier.digest != given.digest(shared):
                stale_count += 1
                stale_names += f"'{given.source}', " * (stale_count <= _MOST_NAMED)
    if stale_count:
        others = f" and {stale_count - _MOST_NAMED:,} more" * (stale_count > _MOST_NAMED)
        raise HandrailError(
            f"'{job.output}' answers {stale_names[:-2]}{others} for another model, prompt, length or "
            "content. Give another --output, or delete the results that are out of date."
        )
    if results and results.count and not progress.done:
        raise HandrailError(
            f"'{job.output}' has results, but none for '{job.input}'. "
            "Spell --input as before, or give another --output."
        )
    return progress
