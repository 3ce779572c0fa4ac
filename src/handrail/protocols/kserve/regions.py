"""The regions of Triton's system shared memory extension, which HTTP and gRPC share.

A region is read and written through its descriptor, and never mapped. A client that shrinks it then gets an
error, where a mapping would kill the front with SIGBUS; and one that unlinks it can go on using it.
"""

import ipaddress
import os
import re
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from handrail.core.access import current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS
from handrail.core.records import Buffer
from handrail.protocols.http import Json

MAX_REGIONS = 256  # of one API key; each holds a descriptor

_FOLDER = "/dev/shm"
_KEY = re.compile(r"/*([^/\0]{1,255})")
# What libraries in a worker keep there: semaphores, torch's tensors, and the state of NCCL, CUDA and OpenMP.
# The last is Triton's own, for a Triton on the same machine.
_RESERVED = re.compile(r"sem\.|torch_\d+_\d|nccl-|cuda\.shm\.|__KMP_|triton_python_backend_shm_region_")
_MAX_NAME_CHARACTERS = 256
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class SharedRegion:
    """It stays open while any request holds it, also after it has been unregistered."""

    def __init__(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self.name, self.key, self.offset, self.byte_size = name, key, offset, byte_size
        self._descriptor = _open(key)
        weakref.finalize(self, os.close, self._descriptor)
        facts = os.fstat(self._descriptor)
        self.inode = facts.st_ino
        if not stat.S_ISREG(facts.st_mode):
            raise HandrailError(f"'{key}' is not a shared memory object.")
        if offset + byte_size > facts.st_size:
            wanted = f"{byte_size} bytes at offset {offset}"
            raise HandrailError(f"The shared memory object '{key}' has {facts.st_size} bytes, not {wanted}.")

    def read(self, offset: int, size: int) -> bytearray:
        self._copy(os.preadv, data := bytearray(size), offset)
        return data

    def write(self, offset: int, data: Buffer) -> None:
        if os.fstat(self._descriptor).st_size < self.offset + offset + len(data):  # a write would regrow it
            raise self._shrunk()
        self._copy(os.pwritev, data, offset)

    def _copy(self, move: Callable[[int, list[memoryview], int], int], data: Buffer, offset: int) -> None:
        rest, position = memoryview(data), self.offset + offset
        while rest:
            try:
                count = move(self._descriptor, [rest], position)
            except OSError as error:  # such as a full /dev/shm
                message = f"The shared memory region '{self.name}' cannot be used: {error.strerror}."
                raise HandrailError(message, ErrorCode.INTERNAL) from None
            if not count:
                raise self._shrunk()
            rest, position = rest[count:], position + count

    def _shrunk(self) -> HandrailError:
        return HandrailError(f"The shared memory region '{self.name}' has shrunk since it was registered.")


def _open(key: str) -> int:
    if not (match := _KEY.fullmatch(key)):
        raise HandrailError("A shared memory key is one name, such as '/input', with no other slash.")
    if _RESERVED.match(match[1]):
        message = f"The shared memory key '{key}' begins as a library's own objects do; choose another."
        raise HandrailError(message, ErrorCode.FORBIDDEN)
    try:
        return os.open(f"{_FOLDER}/{match[1]}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise HandrailError(f"Unable to open shared memory region '{key}': {error.strerror}.") from None


@dataclass(frozen=True, slots=True)
class SharedRegions:
    is_allowed: bool = False
    max_input_bytes: int = DEFAULT_LIMITS.max_body_bytes  # of one request, as the front copies them
    by_scope: dict[str | None, dict[str, SharedRegion]] = field(default_factory=dict)

    def of_client(self, address: str, get_header: Callable[[str], object]) -> "ClientRegions":
        """Those of the current caller."""
        if not self.is_allowed:
            message = "This server has system shared memory turned off; --allow-client-shm=true turns it on."
            return ClientRegions(self, {}, HandrailError(message, ErrorCode.UNSUPPORTED))
        if not _is_loopback(address) or any(map(get_header, _PROXY_HEADERS)):
            message = "System shared memory is only for clients that connect over loopback, with no proxy."
            return ClientRegions(self, {}, HandrailError(message, ErrorCode.FORBIDDEN))
        return ClientRegions(self, self.by_scope.setdefault(current_caller.get().scope, {}), None)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True, slots=True)
class ClientRegions:
    """A client that is refused has none, but may still list and unregister them, as many do by habit."""

    server: SharedRegions
    _own: dict[str, SharedRegion]
    _refusal: HandrailError | None

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._check_allowed()
        if not 0 < len(name) <= _MAX_NAME_CHARACTERS:
            raise HandrailError(f"A shared memory region's name has 1 to {_MAX_NAME_CHARACTERS} characters.")
        if name in self._own:
            raise HandrailError(f"shared memory region '{name}' already in manager", ErrorCode.ALREADY_EXISTS)
        if len(self._own) >= MAX_REGIONS:
            raise HandrailError(f"The limit is {MAX_REGIONS} shared memory regions; unregister one first.")
        region = SharedRegion(name, key, offset, byte_size)
        others = (regions for regions in self.server.by_scope.values() if regions is not self._own)
        if any(one.inode == region.inode for regions in others for one in regions.values()):
            message = f"The shared memory object '{key}' is registered with another API key."
            raise HandrailError(message, ErrorCode.FORBIDDEN)
        self._own[name] = region

    def unregister(self, name: str) -> None:
        """With no name, all."""
        if name:
            self._own.pop(name, None)
        else:
            self._own.clear()

    def status(self, name: str) -> list[Json]:
        regions = [self.find(name)] if name and not self._refusal else self._own.values()
        return [
            {"name": one.name, "key": one.key, "offset": one.offset, "byte_size": one.byte_size}
            for one in regions
        ]

    def find(self, name: str) -> SharedRegion:
        self._check_allowed()
        if name not in self._own:
            message = f"Unable to find system shared memory region: '{name[:_MAX_NAME_CHARACTERS]}'"
            raise HandrailError(message)
        return self._own[name]

    def _check_allowed(self) -> None:
        if self._refusal:  # a copy, or its traceback would hold it and the request in a cycle
            raise HandrailError(self._refusal.message, self._refusal.code)
