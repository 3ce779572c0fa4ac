"""What a soak saw, and whether that is a failure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

KILLED = "its worker was killed"
_AFTERMATH_S = 10.0  # within which the requests of a killed worker must have failed
# Allocators keep a little more as they meet larger peaks. One small object a request soon outgrows this.
MAX_GROWTH_BYTES = 8 * 2**20


@dataclass(slots=True)
class Outcomes:
    """Each count is by kind or by cause."""

    requests: Counter[str] = field(default_factory=Counter)
    hang_ups: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    unanswered: Counter[str] = field(default_factory=Counter)
    wrong: Counter[str] = field(default_factory=Counter)

    def judge(
        self, kind: str, expected: str, text: str, error: str | None, seconds_since_kill: float
    ) -> None:
        if not expected.startswith(text):
            self.wrong[kind] += 1
        elif error is not None:
            is_due = "is being restarted" in error and seconds_since_kill < _AFTERMATH_S
            self.errors[KILLED if is_due else f"{kind}: {error[:200]}"] += 1
        elif text != expected:
            self.unanswered[f"{kind}: cut short with no error"] += 1


@dataclass(frozen=True, slots=True)
class Holdings:
    private_bytes: int
    descriptors: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    processes: dict[str, Holdings]  # the front, and the workers that are never killed
    workers: int
    open_requests: int
    kv_blocks_used: int
    restarts: int


@dataclass(frozen=True, slots=True)
class Findings:
    outcomes: Outcomes
    early: Snapshot
    late: Snapshot
    kills: int
    tracebacks: int

    def failures(self) -> Iterator[str]:
        outcomes, late = self.outcomes, self.late
        counts = {
            "requests unanswered": outcomes.unanswered.total(),
            "requests answered with data not their own": outcomes.wrong.total(),
            "errors that no kill explains": outcomes.errors.total() - outcomes.errors[KILLED],
            "restarts more than kills": late.restarts - self.kills,
            "workers more than at first": late.workers - self.early.workers,
            "requests open at rest": late.open_requests,
            "KV blocks held at rest": late.kv_blocks_used,
            "tracebacks in the server's log": self.tracebacks,
        }
        yield from (f"{count} {what}" for what, count in counts.items() if count)
        for name, before in self.early.processes.items():
            if (after := late.processes.get(name)) is None:
                yield f"the {name} process died"
                continue
            if after.private_bytes - before.private_bytes > MAX_GROWTH_BYTES:
                yield f"the {name} process's memory grew by more than {MAX_GROWTH_BYTES >> 20} MiB"
            if after.descriptors > before.descriptors:
                yield f"the {name} process has more descriptors"

    def lines(self) -> Iterator[str]:
        outcomes, early, late = self.outcomes, self.early, self.late
        counts = {
            "requests awaited": outcomes.requests,
            "requests abandoned": outcomes.hang_ups,
            "errors": outcomes.errors,
            "unanswered": outcomes.unanswered,
            "answered with data not their own": outcomes.wrong,
        }
        for title, counter in counts.items():
            yield f"{counter.total():9,} {title}"
            yield from (f"    {count:9,} {cause}" for cause, count in sorted(counter.items()))
        yield f"{self.kills:9,} workers killed, {late.restarts} restarted"
        yield "At rest, early -> late:"
        for name, after in late.processes.items():
            before = early.processes[name]
            memory = f"{before.private_bytes / 2**20:6.1f} -> {after.private_bytes / 2**20:6.1f} MiB"
            yield f"    {name:10} {memory}   {before.descriptors:3} -> {after.descriptors:3} descriptors"
        yield f"    KV blocks held: {early.kv_blocks_used} -> {late.kv_blocks_used}"
        yield f"    open requests: {early.open_requests} -> {late.open_requests}"
