"""Remembers images and videos by their encoded bytes, so that a second question decodes and sees nothing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from hashlib import sha256
from weakref import WeakValueDictionary

from handrail.core.requests import Media
from handrail.engine.visual import Visual


def digest_of(media: Iterable[Media], scope: bytes) -> bytes:
    facts = [
        (sha256(one.data).digest(), one.modality.value, one.one_tile, one.fps, one.max_frames)
        for one in media
    ]
    return sha256(repr((scope, facts)).encode()).digest()


class VisionCache:
    """Any thread may use it. A visual that is in some prompt is shared even before it is encoded."""

    def __init__(self, most_bytes: int) -> None:
        self._spare_bytes = most_bytes
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[bytes, Visual] = WeakValueDictionary()
        self._kept: OrderedDict[Visual, int] = OrderedDict()  # with their sizes, the stalest first
        self._makers: WeakValueDictionary[bytes, threading.Semaphore] = WeakValueDictionary()

    def find(self, digest: bytes) -> Visual | None:
        with self._lock:
            return self._alive.get(digest)

    def find_encoded(self, digest: bytes) -> Visual | None:
        visual = self.find(digest)
        return None if visual is None or visual.tiles_left else visual

    def find_or_make(self, digest: bytes, make: Callable[[], Visual]) -> Visual:
        """Of several threads that miss together, one makes the visual; if it fails, the next tries."""
        with self._lock:
            turn = self._makers.setdefault(digest, threading.Semaphore())
        with turn:
            visual = self.find(digest) or make()
            with self._lock:
                self._alive[digest] = visual
            return visual

    def keep(self, visuals: Iterable[Visual]) -> None:
        """Hold those that are encoded beyond the life of their prompts."""
        with self._lock:
            for visual in visuals:
                if visual in self._kept:
                    self._kept.move_to_end(visual)
                elif visual.embeddings is not None:
                    self._kept[visual] = visual.embeddings.nbytes
                    self._spare_bytes -= visual.embeddings.nbytes
            while self._spare_bytes < 0:
                self._spare_bytes += self._kept.popitem(last=False)[1]
