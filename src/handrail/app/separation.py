"""Keeps a model's new version from the files of the old one.

Code often passes each request through one fixed file, and may warm up through it too, so two versions at
once could swap their users' data. For such code the old version finishes first, and new requests wait.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from handrail.check.startup import find_shared_file
from handrail.core.model import Catalog, ModelState
from handrail.core.specs import HandlerSpec, TritonSpec, exported_file
from handrail.repository.fingerprints import drop_stale_bytecode, fingerprint
from handrail.repository.load_jobs import LoadJob
from handrail.repository.loader import divert
from handrail.supervisor.model import SupervisedModel
from handrail.triton.planning import config_of


@asynccontextmanager
async def separated(job: LoadJob, older: Sequence[SupervisedModel], catalog: Catalog) -> AsyncIterator[None]:
    """For the time in which the job's model loads and takes over."""
    older = [model for model in older if model.options.code_folder and not model.diversion]
    if not (older and (cause := await asyncio.to_thread(_prepare, job))):
        yield
        return
    logging.getLogger("handrail").warning("Requests for '%s' wait while it loads, as %s.", job.name, cause)
    stand_ins = {model: divert(model, catalog) for model in older if not model.diversion}
    try:
        for model, stand_in in stand_ins.items():
            model.move_waiting(stand_in)
            await model.drain()
            if model.state is ModelState.WAKING:  # its warm-up may use the file too
                await model.unload()
            for client in model.clients:  # a call whose client has gone may still be running
                await client.wait_until_idle()
        yield
    finally:
        for model, stand_in in stand_ins.items():
            if model.diversion is stand_in:  # or else it has retired meanwhile
                model.diversion = None
            stand_in.settle()


def _prepare(job: LoadJob) -> str | None:
    """Returns why the two versions cannot run at once."""
    first, code = job.plans[0], job.settings.code
    if first.info.is_ensemble or exported_file(first.spec) or not (folder := first.code_folder):
        return None
    drop_stale_bytecode(folder, fingerprint(folder))
    if job.is_hosted:
        runs_as_copies = code.workers > 1 or code.shared_tmp
    else:
        runs_as_copies = sum(group["count"] for group in config_of(first.info)["instance_group"]) > 1
    if runs_as_copies:
        return None
    specs = (plan.spec for plan in job.plans if isinstance(plan.spec, HandlerSpec | TritonSpec))
    return next(filter(None, map(find_shared_file, specs)), None)
