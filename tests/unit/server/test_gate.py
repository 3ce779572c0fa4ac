"""The gate around an application that does next to nothing."""

import asyncio
import re

import pytest
from starlette.responses import Response

from handrail.core.capacity import BodyBudget
from handrail.core.limits import DEFAULT_LIMITS
from handrail.protocols.http import Route, deferred
from handrail.server.asgi import AsgiApplication
from handrail.server.exchange import HttpService
from handrail.server.gate import Gate
from handrail.server.keys import Keys
from handrail.server.reporter import RequestReporter
from handrail.server.request_metrics import GRPC, RequestCounts
from handrail.server.routing import Router
from handrail.settings.options import AccessOptions
from handrail.timing.record import RequestRecord

BROWSER = {"user-agent": "Mozilla/5.0"}


async def succeed(request):
    return Response("fine")


async def fail(request):
    raise RuntimeError("at /secret/path")


ROUTER = Router(
    [Route("/models/{name}", deferred(succeed), ("GET", "POST")), Route("/fail", deferred(fail), ("POST",))]
)


def call(
    headers=None, method="POST", path="/models/m", counts=None, leaves=False, address="127.0.0.1", **access
):
    """Returns the status, the headers and the body."""
    sent = []

    async def receive():
        return {"type": "http.disconnect" if leaves else "http.request"}

    async def send(message):
        sent.append(message)

    pairs = [(k.encode(), v.encode()) for k, v in ({"host": "127.0.0.1:8000"} | (headers or {})).items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs, "query_string": b""}
    scope["server"] = (address, 8000)
    options = AccessOptions(**access)
    gate = Gate(options, Keys(options), RequestReporter(counts or RequestCounts()))
    asyncio.run(
        AsgiApplication(HttpService(ROUTER, DEFAULT_LIMITS, BodyBudget(1), gate))(scope, receive, send)
    )
    if not sent:
        return None
    return (
        sent[0]["status"],
        {k.decode(): v.decode() for k, v in sent[0]["headers"]},
        sent[1]["body"].decode(),
    )


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("POST", {}),
        ("POST", {"host": "api.example.com"}),  # a program, through a proxy that keeps the name
        ("POST", {"sec-fetch-mode": "cors"}),  # Node's fetch
        ("POST", {"origin": "http://127.0.0.1:8000", "sec-fetch-site": "same-origin"}),
        ("POST", {"origin": "https://api.example.com", "sec-fetch-site": "same-origin"}),
        ("POST", {"origin": "http://gpu-box:8000", "host": "gpu-box:8000"}),
        ("POST", {"origin": "http://[::1]:8000", "host": "[::1]:8000"}),
        ("POST", {"origin": "http://ui.localhost", "host": "ui.localhost"}),
        ("GET", {"sec-fetch-site": "none"}),
        ("GET", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}),
    ],
)
def test_programs_proxies_and_own_pages_get_in(method, headers):
    status, answered, _ = call(headers, method)
    assert (status, "access-control-allow-origin" in answered) == (200, False)


@pytest.mark.parametrize(
    ("method", "headers", "remedy"),
    [
        ("POST", {"origin": "https://other.example"}, "--cors-origin"),
        ("POST", {"origin": "null"}, "--cors-origin"),
        ("POST", {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"}, "--cors-origin"),
        ("POST", {"origin": "http://127.0.0.1:3000"}, "--cors-origin"),
        ("POST", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, "--cors-origin"),
        ("GET", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, "--cors-origin"),
        ("OPTIONS", {"origin": "https://other.example"}, "--cors-origin"),
        ("POST", {"origin": "http://other.example:8000", "host": "other.example:8000"}, "--allowed-host"),
        ("GET", BROWSER | {"host": "other.example:8000"}, "--allowed-host"),
        ("GET", BROWSER | {"host": "127.0.0.1.other.example"}, "--allowed-host"),
        ("GET", BROWSER | {"host": "localhost.other.example"}, "--allowed-host"),
    ],
)
def test_a_foreign_page_is_refused(method, headers, remedy):
    status, _, body = call(headers, method, cors_origins=("https://app.example",))
    assert (status, remedy in body) == (403, True)


def test_a_page_that_hides_the_browsers_name_is_known_by_its_languages():
    page = {"host": "other.example:8000", "user-agent": "curl/8.0", "accept-language": ""}
    assert [call(page, "GET", address=one)[0] for one in ("127.0.0.1", "::1")] == [403, 403]
    node = page | {"accept-language": "*", "sec-fetch-mode": "cors"}
    programs = [call(node, "GET"), call(page, "POST"), call(page, "GET", address="192.0.2.1")]
    assert [answer[0] for answer in programs] == [200] * 3


@pytest.mark.parametrize("host", ["api.example.com", "API.example.com:8000", "127.0.0.1:8000"])
def test_an_allowed_host_admits_its_own_pages_only(host):
    origins = ("http://api.example.com", "http://other.example")
    answers = [call({"host": host, "origin": one}, allowed_hosts=("api.example.com",)) for one in origins]
    assert [answer[0] for answer in answers] == [200, 403]


@pytest.mark.parametrize("listed", ["https://app.example", "*"])
def test_a_listed_origin_may_read_the_answer(listed):
    headers = {"origin": "https://app.example", "sec-fetch-site": "cross-site"}
    status, answered, _ = call(headers, cors_origins=(listed,))
    assert (status, answered["access-control-allow-origin"], answered["vary"]) == (200, listed, "origin")


def test_a_well_formed_id_is_kept_and_any_other_replaced():
    assert call({"x-request-id": "a" * 128})[1]["x-request-id"] == "a" * 128
    made = {call({"x-request-id": bad})[1]["x-request-id"] for bad in ("", "a" * 129, "a b", "a\n", "é", '"')}
    assert [bool(re.fullmatch("[0-9a-f]{32}", one)) for one in made] == [True] * 6


def test_a_fault_of_ours_is_described_only_in_the_log(caplog):
    status, headers, body = call(path="/fail")
    assert (status, "x-request-id" in headers, "secret" in body) == (500, True, False)
    assert "/secret/path" in caplog.text


def test_counts_have_a_fixed_set_of_labels():
    counts = RequestCounts()
    for word in ("ONE", "TWO"):
        call(path=f"/models/{word}", counts=counts)
        call(path=f"/{word}", method=word, counts=counts)
    call(leaves=True, counts=counts)
    requests, errors, durations = (
        {tuple(sample.labels.values()): sample.value for sample in family.samples}
        for family in counts.collect()
        if family.name.startswith("handrail_http")
    )
    assert errors == {("other", "unmatched", "404"): 2, ("POST", "/models/{name}", "499"): 1}
    assert requests == errors | {("POST", "/models/{name}", "200"): 2}
    assert durations["POST", "/models/{name}", "200", "+Inf"] == 2


def test_a_bucket_holds_its_bound_and_all_below():
    counts = RequestCounts()
    for seconds in (0.001, 0.0011, 1000) * 500:
        counts.count(GRPC, ("Any", "OK"), RequestRecord(times_ms=(seconds * 1000,)))
    (durations,) = (one for one in counts.collect() if one.name == "handrail_grpc_request_duration_seconds")
    values = {
        sample.labels.get("le", sample.name.rpartition("_")[2]): sample.value for sample in durations.samples
    }
    assert [values[key] for key in ("0.001", "0.0025", "300.0", "+Inf", "count")] == [
        500,
        1000,
        1000,
        1500,
        1500,
    ]
    assert values["sum"] == pytest.approx(500 * 1000.0021)
