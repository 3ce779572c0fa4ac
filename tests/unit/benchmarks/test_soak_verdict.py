"""Each of the soak's checks can fail."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.soak.turn_models import NAMES
from benchmarks.soak.turns import TurnFindings
from benchmarks.soak.verdict import MAX_GROWTH_BYTES, Findings, Holdings, Outcomes, Snapshot

AT_REST = Snapshot({"front": Holdings(100, 10)}, workers=2, open_requests=0, kv_blocks_used=0, restarts=1)
RESTARTED = "The worker of 'a' was killed and is being restarted."


def failures(text="ab", error=None, seconds_since_kill=1, tracebacks=0, **late):
    outcomes = Outcomes()
    outcomes.judge("HF", "ab", text, error, seconds_since_kill)
    return list(Findings(outcomes, AT_REST, replace(AT_REST, **late), 1, tracebacks).failures())


def test_a_right_answer_and_the_error_of_a_kill_pass():
    assert failures() == failures("a", RESTARTED) == []


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        ({"text": "ax"}, "not their own"),
        ({"text": "x", "error": RESTARTED}, "not their own"),
        ({"text": "a"}, "unanswered"),
        ({"error": "No."}, "no kill explains"),
        ({"error": RESTARTED, "seconds_since_kill": 15}, "no kill explains"),
        ({"restarts": 2}, "restarts"),
        ({"workers": 3}, "workers"),
        ({"open_requests": 1}, "open at rest"),
        ({"kv_blocks_used": 1}, "KV blocks"),
        ({"tracebacks": 1}, "tracebacks"),
        ({"processes": {}}, "died"),
        ({"processes": {"front": Holdings(101 + MAX_GROWTH_BYTES, 10)}}, "memory"),
        ({"processes": {"front": Holdings(100, 11)}}, "descriptors"),
    ],
)
def test_each_fault_is_a_failure(change, failure):
    (found,) = failures(**change)
    assert failure in found


@pytest.mark.parametrize(
    ("answer", "change", "expected"),
    [
        (("new", None), {}, []),
        (("older", None), {}, ["1 x 'engine' answered 'older', and not 'new'"]),
        (("new", "No."), {}, ["1 x 'engine' failed: No."]),
        (("new", None), {"answers": Counter(NAMES[:-1])}, ["'decoupled' answered nothing"]),
        (("new", None), {"loads": Counter(NAMES + NAMES[1:])}, ["'engine' never came back"]),
        (("new", None), {"replacements": Counter()}, ["no model was replaced"]),
        (("new", None), {"peak_bytes": 120}, ["the workers exceeded the budget"]),
    ],
)
def test_each_fault_in_taking_turns_is_a_failure(answer, change, expected):
    findings = replace(TurnFindings(100, Counter(NAMES), Counter(NAMES * 2), Counter(NAMES)), **change)
    findings.judge("engine", *answer, right=["old", "new"])
    assert list(findings.failures()) == expected
