"""Where a URL may lead. The resolver and the connect step are fakes, so nothing leaves loopback."""

import pytest

from handrail.core.errors import HandrailError
from tests.unit.media.hosts import PUBLIC, answer

NOT_PUBLIC = [
    *("0.0.0.0", "127.0.0.1", "127.9.9.9", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
    *("100.64.0.1", "192.0.0.100", "192.88.99.1", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
    *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff0e::1", "2001:db8::1", "3fff::1", "2001::1"),
    *(
        "::ffff:127.0.0.1",
        "::ffff:100.64.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "64:ff9b:1::1",
        "2002:a00:1::",
    ),
]


def test_an_address_that_is_not_public_is_never_dialled(fetch, internet):
    for address in NOT_PUBLIC:
        internet.names |= {"inside.test": [address], "mixed.test": [PUBLIC, address]}
        for name in (f"[{address}]" if ":" in address else address, "inside.test", "mixed.test"):
            with pytest.raises(HandrailError, match=r"not at a public address.*--media-host"):
                fetch(f"http://{name}/a")
    assert internet.dialled == []


@pytest.mark.parametrize("name", ["2130706433", "0x7f.1", "127.1", "0177.0.0.1"])
def test_an_odd_spelling_of_an_address_is_judged_by_what_it_resolves_to(fetch, internet, name):
    internet.names[name] = ["127.0.0.1"]
    with pytest.raises(HandrailError, match="not at a public address"):
        fetch(f"http://{name}/a")
    assert internet.dialled == []


@pytest.mark.parametrize("address", [PUBLIC, "2606:2800:220:1::1", "64:ff9b::5db8:d822"])
def test_a_name_is_resolved_once_and_its_checked_address_is_dialled(fetch, internet, host, address):
    internet.names["cdn.test"], host.pages["/a%20b?c=d"] = [address], answer(b"file")
    assert fetch("HTTP://CDN.test:8080/a b?c=d#e") == [b"file"]
    assert (internet.asked, internet.dialled) == (["cdn.test"], [(address, 8080)])
    assert host.requests[0][1].get_all("Host") == ["cdn.test:8080"]


def test_the_next_address_is_tried_when_one_is_down(fetch, internet, host):
    internet.names["cdn.test"], host.pages["/a"] = ["2606:2800:220:1::1", PUBLIC], answer(b"file")
    internet.down = {"2606:2800:220:1::1"}
    assert fetch("http://cdn.test/a") == [b"file"]
    internet.down.add(PUBLIC)
    with pytest.raises(HandrailError, match="accepts no connection"):
        fetch("http://cdn.test/a")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://cdn.test/a", "must start with http"),
        ("/srv/a.png", "must start with http"),
        ("cdn.test/a", "must start with http"),
        ("http://cdn.test\\@inside.test/a", "backslash"),
        ("http://cdn.test/a\r\nX: y", "control character"),
        ("http://cdn.test/\ud800", "control character"),
        ("http://user:secret@cdn.test/a", "user name"),
        ("http:///a", "no valid host"),
        ("http://cdn.test:0/a", "no valid host"),
        ("http://cdn.test:65536/a", "no valid host"),
        ("http://[fe80::1%25eth0]/a", "no valid host"),
        ("http://cdn..test/a", "no valid host"),
        (f"http://{'a' * 64}.test/a", "no valid host"),
        pytest.param("http://cdn.test/".ljust(8193, "a"), "at most 8,192", id="long"),
    ],
)
def test_a_doubtful_url_is_refused_before_any_lookup(fetch, internet, url, cause):
    with pytest.raises(HandrailError, match=cause):
        fetch(url)
    assert internet.asked == internet.dialled == []


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("Store.test", ["store.test", "STORE.test.:9000"], ["a.store.test", "10.0.0.5"]),
        ("store.test:9000", ["store.test:9000"], ["store.test", "store.test:9001"]),
        ("store.test:80", ["store.test"], ["store.test:443"]),
        ("10.0.0.5", ["10.0.0.5:1"], ["store.test"]),
        ("[fd00::1]:9000", ["[fd00::1]:9000"], ["[fd00::1]"]),
        ("fd00::1", ["[FD00::1]"], ["[fd00::2]"]),
    ],
)
def test_a_listed_host_may_be_private(fetch, internet, host, entry, allowed, refused):
    internet.names = {name: ["10.0.0.5"] for name in ("store.test", "store.test.", "a.store.test")}
    host.pages["/a"] = answer(b"file")
    for authority in allowed:
        assert fetch(f"http://{authority}/a", hosts=(entry,)) == [b"file"]
    for authority in refused:
        with pytest.raises(HandrailError, match="not at a public address"):
            fetch(f"http://{authority}/a", hosts=(entry,))


@pytest.mark.parametrize("entry", ["", "http://store.test", "store.test/a", "*.test", "a@b.test", "a.test:x"])
def test_a_malformed_listed_host_is_named(fetch, entry):
    with pytest.raises(HandrailError, match="--media-host takes HOST or HOST:PORT"):
        fetch(hosts=(entry,))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("http://inside.test/a", "not at a public address"),
        ("//10.0.0.5/a", "not at a public address"),
        ("http://store.test:81/a", "not at a public address"),
        ("file://{root}/a", "redirect from store.test was refused.*must start with http"),
        ("http://user@cdn.test/a", "user name"),
        ("/\\inside.test/a", "backslash"),
        ("http://[cdn.test/a", "damaged"),
        ("", "names no URL"),
    ],
)
def test_a_redirect_is_checked_like_the_first_url(fetch, internet, host, tmp_path, target, cause):
    (tmp_path / "a").write_bytes(b"file")
    internet.names |= {"store.test": ["10.0.0.5"], "inside.test": ["10.0.0.6"]}
    host.pages = {"/go": answer(status=302, Location=target.format(root=tmp_path)), "/a": answer(b"file")}
    with pytest.raises(HandrailError, match=cause):
        fetch("http://store.test/go", hosts=("store.test:80",), root=str(tmp_path))
    assert internet.dialled == [("10.0.0.5", 80)]


def test_a_name_that_turns_private_between_hops_is_refused(fetch, internet, host):
    def redirect():
        internet.names["cdn.test"] = ["10.0.0.5"]
        yield answer(status=302, Location="/a")

    host.pages = {"/go": redirect(), "/a": answer(b"file")}
    with pytest.raises(HandrailError, match="not at a public address"):
        fetch("http://cdn.test/go")


def test_five_redirects_are_followed_and_six_are_not(fetch, host):
    for step, status in enumerate((301, 302, 303, 307, 308, 302)):
        host.pages[f"/d/{step}"] = answer(status=status, Location=step + 1 if step < 5 else "../ş")
    host.pages["/%C5%9F"] = answer(b"file")
    assert fetch("http://cdn.test/d/1") == [b"file"]
    with pytest.raises(HandrailError, match="redirects more than 5 times"):
        fetch("http://cdn.test/d/0")
