"""What is said of a request on either protocol: its id, its line in the log, and its Server-Timing."""

import logging
import re
from binascii import hexlify
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from random import getrandbits
from urllib.parse import quote

from handrail.core.errors import ErrorCode
from handrail.core.phases import Phase
from handrail.logs.lines import REQUEST_LOGGER, logged_as
from handrail.timing.record import RequestRecord

UNMATCHED = "unmatched"  # the label of whatever reached no route, so that no client's text becomes one
GRPC_METHOD = "gRPC"

Status = int | str  # HTTP's number, or the name of gRPC's code

_WELL_FORMED_ID = re.compile(rb"[\w.:/+=@-]{1,128}")

_logger = logging.getLogger(REQUEST_LOGGER)


@dataclass(frozen=True, slots=True)
class EndedRequest:
    """It holds no error's message, which may quote a prompt."""

    id: bytes
    method: str
    route: str  # a template, or the whole name of a gRPC method
    path: str
    status: Status
    client: str
    headers: Iterable[tuple[bytes, bytes]]
    record: RequestRecord
    is_abandoned: bool = False  # by its client

    @property
    def error(self) -> str:
        """How its model's work failed. The status of a stream does not show that."""
        code = self.record.error
        return code.value if code and (code is not ErrorCode.CANCELLED or self.is_abandoned) else ""


def choose_request_id(offered: bytes | None) -> bytes:
    """An id is no secret, so it need not cost a system call."""
    if offered and _WELL_FORMED_ID.fullmatch(offered):
        return offered
    return hexlify(getrandbits(128).to_bytes(16))


def is_failure(status: Status) -> bool:
    return status >= 400 if isinstance(status, int) else status != "OK"


def log_request(ended: EndedRequest, trace_id: str) -> None:
    record = ended.record
    fields = {
        "method": ended.method,
        "path": ended.path,
        "status": ended.status,
        "duration_ms": round(record.times_ms[-1], 2),
        "client": ended.client,
    }
    names = {"trace_id": trace_id, "model": record.model, "adapter": record.adapter, "key": record.key}
    labels: dict[str, object] = {name: value for name, value in names.items() if value}
    if record.tokens:
        labels |= {f"{kind}_tokens": count for kind, count in asdict(record.tokens).items()}
    labels |= {
        f"{phase.value}_ms": round(ms, 2) for phase, ms in zip(record.phases, record.times_ms, strict=False)
    }
    if error := ended.error:
        labels["error"] = error
    level = logging.WARNING if is_failure(ended.status) else logging.INFO
    with logged_as(ended.id):
        extra = {"fields": fields, "labels": labels}
        _logger.log(level, "%s %s %s %s ms client=%s", *fields.values(), extra=extra)


def server_timing(record: RequestRecord) -> bytes:
    """The value of the header, as of the record's last `measure`."""
    value = _timing_template(record.model, record.adapter, record.key, record.phases) % record.times_ms
    if tokens := record.tokens:
        counts = b", prompt_tokens;desc=%d, cached_tokens;desc=%d, generated_tokens;desc=%d"
        return value + counts % (tokens.prompt, tokens.cached, tokens.generated)
    return value


@lru_cache(maxsize=1024)
def _timing_template(model: str, adapter: str, key: str, phases: tuple[Phase, ...]) -> bytes:
    names = {"model": model, "adapter": adapter, "key": key}
    known = ", ".join(
        f'{kind};desc="{quote(name, errors="replace")}"' for kind, name in names.items() if name
    )
    durations = "".join(f", {name};dur=%.2f" for name in (*(phase.value for phase in phases), "total"))
    return (known.replace("%", "%%") + durations).encode()
