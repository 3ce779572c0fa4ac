"""The arithmetic of `handrail bench`, on invented timings."""

from dataclasses import astuple

import pytest

from handrail.bench.connection import ClientResponse
from handrail.bench.options import LoadProfile, plan_load
from handrail.bench.prompts import PromptGenerator
from handrail.bench.responses import read_answer
from handrail.bench.statistics import FailureCount, SampleStats
from handrail.bench.targets import RequestError, RequestSample
from handrail.cli.bench import render


def report_on(*outcomes, seconds=2, client_cpu=0.1):
    stats = SampleStats()
    for outcome in outcomes:
        (stats.add if isinstance(outcome, RequestSample) else stats.fail)(outcome)
    return stats.report(seconds, client_cpu=client_cpu, interrupted=False)


def stream(*pieces):
    """The pieces arrive at 1 s, 2 s and so on."""
    headers = {b"content-type": b"text/event-stream; charset=utf-8"}
    return read_answer(ClientResponse(0, 9, 200, headers, list(enumerate(pieces, 1))))


def test_percentiles_are_by_nearest_rank():
    report = report_on(*(RequestSample(5, 5 + ms / 1000) for ms in range(200, 0, -1)))
    assert astuple(report.latency_ms) == pytest.approx((100.5, 100, 180, 198, 200))
    assert (report.requests_per_second, report.first_token_ms) == (100, None)
    assert astuple(report_on(RequestSample(0, 1), RequestSample(0, 3)).latency_ms) == (
        2000,
        1000,
        3000,
        3000,
        3000,
    )


def test_the_time_between_tokens_follows_the_servers_count_and_not_the_chunks():
    report = report_on(RequestSample(10, 13, [11, 11.5, 13], prompt_tokens=30, output_tokens=9))
    assert (report.first_token_ms.p50, report.between_tokens_ms.p50) == (1000, 250)
    assert (report.between_chunks_ms.p50, report.between_chunks_ms.max) == (500, 1500)
    assert (report.prompt_tokens_per_second, report.output_tokens_per_second) == (15, 4.5)


@pytest.mark.parametrize(("chunks_s", "tokens"), [([1], 5), ([1, 2], 1), ([1, 2], None), ([], 5)])
def test_no_pace_is_invented(chunks_s, tokens):
    assert report_on(RequestSample(0, 2, chunks_s, 3, tokens)).between_tokens_ms is None


def test_tokens_are_not_totalled_when_an_answer_has_no_count():
    counted = RequestSample(0, 1, [], 3, 5)
    assert report_on(counted, RequestSample(0, 1), counted).output_tokens_per_second is None


def test_failures_are_counted_by_cause_and_touch_no_other_figure():
    errors = [RequestError("timed out"), RequestError("HTTP 503", "full"), RequestError("HTTP 503", "later")]
    report = report_on(RequestSample(0, 1), *errors)
    assert report.failures == (FailureCount("HTTP 503", 2, "full"), FailureCount("timed out", 1, ""))
    assert (report.requests_per_second, report.latency_ms.mean) == (0.5, 1000)
    assert "2 failed, HTTP 503: full" in render(report_on(*errors))


@pytest.mark.parametrize(("client_cpu", "is_said"), [(0.5, False), (0.9, True)])
def test_a_saturated_client_says_so(client_cpu, is_said):
    assert ("saturated" in "".join(render(report_on(RequestSample(0, 1), client_cpu=client_cpu)))) is is_said


def test_only_events_with_output_are_timed_and_each_when_it_is_whole():
    sample = stream(
        b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n: ping\n\n',
        b'data: {"choices":[{"delta":{"con',
        b'tent":"a"}}]}\r\n\r',
        b'\ndata: {"choices":[{"delta":{"reasoning_content":"b"}}]}\n\n',
        b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\n',
        b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":5}}\n\ndata: [DONE]\n\n',
    )
    assert sample == RequestSample(0, 9, [4, 4], 7, 5)


@pytest.mark.parametrize(
    ("last", "message"),
    [(b'data: {"error":{"message":"no"}}\n\n', "error in the stream: no"), (b"data: {", "inside an event")],
)
def test_a_stream_that_ends_badly_is_a_failure(last, message):
    with pytest.raises(RequestError, match=message):
        stream(b"data: 1\n\n", last)


def test_prompts_have_their_length_and_differ_from_their_start_and_between_runs():
    texts = list(map(PromptGenerator(40).text, range(3000)))
    assert {len(text.split()) for text in texts} == {40}
    assert len({tuple(text.split()[:2]) for text in texts}) == 3000
    assert PromptGenerator(40).text(0) != texts[0]
    assert len(PromptGenerator(2).text(0).split()) == 2


def test_a_run_has_both_bounds_unless_one_is_given():
    assert plan_load(1, None, None) == LoadProfile(1, 100_000, 10, 120)
    assert plan_load(1, 5, None) == LoadProfile(1, 5, None, 120)
    assert plan_load(1, None, 600) == LoadProfile(1, None, 600, 600)
