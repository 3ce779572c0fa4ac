"""What `handrail bench` refuses before it connects."""

import math

import pytest

from handrail.bench.address import parse_address
from handrail.bench.options import plan_load
from handrail.core.errors import HandrailError


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "http://", "localhost:http", "[::1", "me:pw@localhost"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(HandrailError, match="URL"):
        parse_address(url)


def test_a_url_needs_no_scheme_and_is_escaped_for_the_request_line():
    address = parse_address("[::1]:9/models/a b%21/?k=é")
    assert (address.origin, address.path, address.query) == (
        "http://[::1]:9",
        "/models/a%20b%21",
        "?k=%C3%A9",
    )


@pytest.mark.parametrize(("requests", "seconds"), [(3, None), (None, 0), (None, math.nan), (None, math.inf)])
def test_a_bound_that_cannot_hold_is_refused(requests, seconds):
    with pytest.raises(HandrailError, match="must be"):
        plan_load(4, requests, seconds)
