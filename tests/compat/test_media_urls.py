"""Media by URL through a real server. Every URL names a mock on loopback, or a file of the test's."""

import base64
import itertools
import json
import socket
import time
from types import SimpleNamespace

import httpx
import pytest

from tests.support.checkpoints import save_tiny_smolvlm
from tests.support.clips import make_clip, make_picture
from tests.support.servers import serve, wait_until
from tests.unit.media.hosts import answer, web_host

ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model, root = save_tiny_smolvlm(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("media")
    with web_host() as listed, web_host() as unlisted:
        authority = f"127.0.0.1:{listed.port}"
        with serve(model, "--media-host", authority, "--media-root", root) as server:
            yield SimpleNamespace(
                server=server,
                root=root,
                model=model,
                listed=listed,
                unlisted=unlisted,
                url=f"http://{authority}",
            )


def chat(kind, url):
    content = [{"type": "text", "text": "What?"}, {"type": f"{kind}_url", f"{kind}_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 6, "temperature": 0}


def ask(site, url, kind="image"):
    return site.server.client.post(ROUTE, json=chat(kind, url))


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_url_is_answered_as_its_bytes_are(site, kind):
    data = make_picture() if kind == "image" else make_clip(20)
    site.listed.pages |= {"/old": answer(status=302, Location="/new"), "/new": answer(data)}
    (site.root / kind).write_bytes(data)
    inline = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    urls = (f"{site.url}/old", (site.root / kind).as_uri(), inline)
    bodies = [ask(site, url, kind).raise_for_status().json() for url in urls]
    outcomes = {(body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]) for body in bodies}
    assert len(outcomes) == 1


def test_a_url_whose_file_has_changed_is_not_answered_from_a_cache(site):
    counts = set()
    for size in ((64, 64), (64, 16)):
        site.listed.pages["/changing"] = answer(make_picture(size))
        counts.add(ask(site, f"{site.url}/changing").json()["usage"]["prompt_tokens"])
    assert len(counts) == 2


def test_a_refused_url_is_a_client_error_and_the_server_carries_on(site):
    elsewhere = f"http://127.0.0.1:{site.unlisted.port}/a"
    site.listed.pages |= {
        "/away": answer(status=302, Location=elsewhere),
        "/huge": answer(Content_Length=2**30),
        "/text": answer(b"not a picture"),
        "/good": answer(make_picture()),
    }
    (site.root / "link").symlink_to(site.model / "config.json")
    for url, status, cause in [
        (elsewhere, 400, "not at a public address"),
        (f"{site.url}/away", 400, "not at a public address"),
        (f"{site.url}/absent", 400, "status 404"),
        (f"{site.url}/text", 400, "not an image"),
        (f"{site.url}/huge", 413, "limit of 64 MiB"),
        ((site.root / "link").as_uri(), 400, "--media-root"),
    ]:
        response = ask(site, url)
        assert response.status_code == status
        assert cause in response.text
        assert str(site.root.parent) not in response.text
    assert site.unlisted.requests == []
    assert ask(site, f"{site.url}/good").status_code == 200


def test_a_download_holds_up_no_other_request_and_ends_with_its_client(site):
    def drip():
        yield b"HTTP/1.1 200 OK\r\n\r\n"
        for piece in itertools.repeat(b"x"):
            time.sleep(0.005)
            yield piece

    site.listed.pages |= {"/slow": drip(), "/good": answer(make_picture())}
    site.listed.hung_up.clear()
    body = json.dumps(chat("video", f"{site.url}/slow"))
    head = (
        f"POST {ROUTE} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(site.server.url).port)) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: any(path == "/slow" for path, _ in site.listed.requests))
        assert ask(site, f"{site.url}/good").status_code == 200
        assert not site.listed.hung_up.is_set()
    assert site.listed.hung_up.wait(15)  # sooner than the download's own deadline would end it


def test_the_replies_to_one_request_share_one_download(site):
    site.listed.pages["/once"] = answer(make_picture())
    body = chat("image", f"{site.url}/once") | {"n": 16, "max_tokens": 32, "ignore_eos": True}
    assert len(site.server.client.post(ROUTE, json=body).json()["choices"]) == 16
    assert [path for path, _ in site.listed.requests].count("/once") == 1
