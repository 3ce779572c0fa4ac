"""`handrail run --input`: answers the inputs that its output does not have yet."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.app.background import BackgroundLoop
from handrail.app.batch.inputs import BatchInput, BatchInputs
from handrail.app.batch.requests import BatchRequests
from handrail.app.batch.results import ResultFile, render_result
from handrail.app.batch.window import OPEN_BODIES, OPEN_FILES, answer_all
from handrail.app.manager import plan_manager
from handrail.app.run import choose_model
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog
from handrail.settings.options import Settings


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
        inputs = stack.enter_context(closing(BatchInputs(job.input, limit, excluded=job.output)))
        manager = plan_manager(settings, print_to_stderr=True)
        model = manager.catalog.find(choose_model(manager.catalog)).info
        requests = BatchRequests(manager, model, settings.limits, job.options, limit)
        requests.check(are_lines=inputs.are_lines)
        shared = json.dumps([model.name, job.options], sort_keys=True).encode()

        def digest(given: BatchInput) -> str:
            return hashlib.sha256(shared + (given.line or b"")).hexdigest()[:12]

        if job.output:
            results = stack.enter_context(closing(ResultFile(job.output)))
        progress = _compare(job, inputs, results, digest)
        if results:
            results.repair()
            write = results.write
        if progress.done == progress.total:
            return progress
        (loop := stack.enter_context(closing(BackgroundLoop(manager)))).start()
        on_ready(manager.catalog)
        on_progress(progress)
        left = (given for given in inputs if not results or results.digest_for(given.source) is None)
        most_open = job.concurrency or (OPEN_BODIES if inputs.are_lines else OPEN_FILES)
        with closing(answer_all(loop, model, left, requests.for_input, most_open)) as outcomes:
            for given, outcome in outcomes:
                write(render_result({"source": given.source, **outcome, "request": digest(given)}))
                progress.done += 1
                progress.errors += "error" in outcome
                on_progress(progress)
        return progress


def _compare(
    job: BatchJob, inputs: BatchInputs, results: ResultFile | None, digest: Callable[[BatchInput], str]
) -> BatchProgress:
    """Refuses an output whose answers would pass for those to other requests."""
    progress = BatchProgress(errors=results.error_count if results else 0)
    for given in inputs:
        progress.total += 1
        if results and (earlier := results.digest_for(given.source)) is not None:
            if earlier != digest(given):
                raise HandrailError(
                    f"'{job.output}' answers '{given.source}' for another model, prompt, length or line. "
                    "Give another --output, or delete the results that are out of date."
                )
            progress.done = progress.resumed = progress.done + 1
    if results and results.count and not progress.done:
        raise HandrailError(
            f"'{job.output}' has results, but none for '{job.input}'. "
            "Spell --input as before, or give another --output."
        )
    return progress
