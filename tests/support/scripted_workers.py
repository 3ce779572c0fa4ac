"""Workers that say only what a test tells them to, and so keep an exact order of events."""

import asyncio

from handrail.supervisor import instance
from handrail.wire.frames import Batch, Load, Loaded, Stop


class ScriptedWorker:
    """With no `details` to report, it leaves Load for the test to answer."""

    group_id = None  # it has no process to measure

    def __init__(self, details):
        self.received = asyncio.Queue()
        self._details = details
        self._answers = asyncio.Queue()
        self.receive = self._answers.get
        self.say = self._answers.put_nowait

    def send(self, frame):
        if isinstance(frame, Load) and self._details is not None:
            self.say(Loaded(self._details))
        elif isinstance(frame, Stop):
            self.kill()
        else:
            self.received.put_nowait(frame)

    async def read_frames(self, handle):
        while (frame := await self.receive()) is not None:
            handle(frame)

    def kill(self):
        self.say(None)

    async def flush(self):
        pass

    async def end(self, grace_s):
        return "exited with status 1"

    async def take(self):
        """The id and the request of the next call."""
        batch = await self.received.get()
        assert isinstance(batch, Batch)
        (call,) = batch.requests.items()
        return call


def script_workers(monkeypatch, details):
    """Returns a queue of the workers that are spawned from now on."""
    workers = asyncio.Queue()

    async def spawn(options):
        workers.put_nowait(worker := ScriptedWorker(details))
        return worker

    monkeypatch.setattr(instance, "spawn_worker", spawn)
    return workers
