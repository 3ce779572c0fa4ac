"""What the routes under /admin do."""

import asyncio
from typing import Any

from handrail.app.manager import LocalModelManager
from handrail.app.planning import plan_while_serving
from handrail.app.targets import ResolvedTarget, limit_shared_weights
from handrail.core.errors import HandrailError
from handrail.settings.options import Settings
from handrail.settings.sources import SettingSources
from handrail.settings.toml_file import read_model_table
from handrail.supervisor.model import SupervisedModel


def check_changes_are_guarded(settings: Settings) -> None:
    server = settings.server
    if server.allows_model_changes and not any(key.is_admin for key in server.access.named_keys):
        raise HandrailError(
            "--allow-model-changes lets a client run any code, so it needs a settings file with one of "
            "[[keys]] that has admin = true. A key of --api-key will not do."
        )
    if server.allows_model_changes and not server.http:
        raise HandrailError("--allow-model-changes needs HTTP, and --allow-http is false.")


class LocalModelControl:
    def __init__(self, manager: LocalModelManager, sources: SettingSources) -> None:
        self.sources = sources  # as they are in force
        self._manager = manager
        self._changer = manager.changer

    async def put(self, name: str, table: dict[str, Any]) -> bool:
        # Read now, so that a mistyped table does not end a load that is under way.
        settings = self.sources.with_only(read_model_table(name, table, self.sources.file)).server_settings()

        async def find() -> ResolvedTarget:
            [resolved] = await plan_while_serving(settings)
            return limit_shared_weights(resolved, self._manager.first_targets.values())

        return await self._changer.put(name, find, is_forced=True)

    async def remove(self, name: str) -> None:
        entry = self._manager.repository.lifecycle.entries.get(name)
        if not ((entry and entry.job) or self._changer.queue.has_any(name)):
            self._manager.catalog.versions(name)
        await self._changer.remove(name)

    async def unload(self, name: str) -> None:
        await asyncio.gather(*(workers.unload() for workers in self._workers_of(name)))

    async def load(self, name: str) -> None:
        await asyncio.gather(*(workers.wake() for workers in self._workers_of(name)))

    def _workers_of(self, name: str) -> list[SupervisedModel]:
        self._manager.repository.versions(name)  # which says why it is not served
        versions = self._manager.repository.lifecycle.entries[name].served.values()
        if any(version.plan.info.is_ensemble for version in versions):
            raise HandrailError(f"'{name}' is an ensemble, and has no workers; name its members.")
        return [version.workers for version in versions if version.workers]
