"""How the playground is served: its headers, the key, a proxy's prefix, and its polling."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.playground.models import write_handler
from tests.playground.pages import open_tab
from tests.support.servers import serve, wait_until, write_files

KEY = "open-sesame"
WITH_KEY = {"authorization": f"Bearer {KEY}"}
SET_HIDDEN = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
SLOW_TO_LOAD = """
    import os, time

    class EndpointHandler:
        def __init__(self, path):
            while os.path.exists(f"{path}/gate"):
                time.sleep(0.01)

        def __call__(self, data):
            return data
"""
FRAGILE = """
    import os

    class EndpointHandler:
        def __init__(self, path):
            if os.path.exists(f"{path}/broken"):
                raise OSError(f"<b>no weights in {path}/broken")

        def __call__(self, data):
            os._exit(7)
"""
FRAGILE_MODELS = {
    "models.toml": """
        [[models]]
        target = "./edited"

        [[models]]
        target = "./crashed"

        [[models]]
        target = "./lazy"
        lazy = true

        [[models]]
        target = "./repository"

        [[keys]]
        name = "all"
        secret = "open-sesame"

        [[keys]]
        name = "limited"
        secret = "only-lazy"
        models = ["lazy"]
    """,
    **{f"{name}/handler.py": FRAGILE for name in ("edited", "crashed", "lazy")},
    "lazy/broken": "",
    "repository/net/config.pbtxt": 'backend: "python"',
    "repository/net/1/model.py": "raise ImportError('no such net')",
}
COUNT_CALLS = "window.calls = 0; const plain = fetch; window.fetch = (...all) => (calls++, plain(...all));"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(
        write_handler(tmp_path_factory.mktemp("serving")), "--api-key", KEY, "--access-log"
    ) as running:
        yield running


@pytest.fixture
def tab(browser, server):
    """A new one for each test, since it keeps the key."""
    with open_tab(browser, server.url) as opened:
        yield opened


@contextmanager
def behind_prefix(server, prefix):
    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix(prefix)
            reply = server.client.request(self.command, path, headers=dict(self.headers), content=body)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_GET = do_POST = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


def give_key(tab, key=KEY):
    expect(tab.page.get_by_label("API key", exact=True)).to_be_focused()
    tab.page.keyboard.insert_text(key)
    tab.page.keyboard.press("Enter")


def sign_in(tab):
    give_key(tab)
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("mirror")
    tab.excuse("status of 401")


def test_only_the_files_are_open_and_they_carry_the_policy(server):
    for path in ("/ui", "/ui/app.js", "/ui/layout.css", "/ui/icon.svg"):
        reply = server.client.get(path)
        assert reply.status_code == 200
        assert reply.headers["x-content-type-options"] == "nosniff"
        policy = reply.headers["content-security-policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
        assert "unsafe" not in policy
    for path, status in (("/ui/state", 200), ("/ui/none.js", 404), ("/ui/..%2Ffiles.py", 404)):
        assert server.client.get(path).status_code == 401
        assert server.client.get(path, headers=WITH_KEY).status_code == status


def test_the_key_is_asked_for_kept_for_the_tab_and_left_out_of_the_snippets(tab, tmp_path):
    page = tab.page
    tab.open()
    give_key(tab, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The API key is wrong.")
    sign_in(tab)
    page.reload()
    tab.send()
    assert KEY not in tab.snippet("curl") + tab.snippet("Python") + page.content() + " ".join(tab.urls)
    assert tab.snippet_answers(tmp_path, HANDRAIL_API_KEY=KEY) == [{"inputs": "Hello!"}] * 2
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    page.get_by_role("button", name="Forget the API key").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0  # the forms have gone with it
    tab.excuse("status of 401")


def test_it_works_behind_a_prefix(browser, server):
    with behind_prefix(server, "/team/models") as root, open_tab(browser, root) as tab:
        tab.page.goto(f"{root}/ui/")
        sign_in(tab)
        tab.send()
        assert f"{root}/models/mirror" in tab.snippet("curl")


def test_a_hidden_tab_does_not_poll_and_polls_are_neither_counted_nor_logged(tab, server):
    page = tab.page
    page.clock.install()
    page.add_init_script(COUNT_CALLS)
    tab.open()
    sign_in(tab)
    tab.send()
    page.evaluate(SET_HIDDEN, True)
    calls = page.evaluate("calls")
    page.clock.run_for(10_000)
    assert page.evaluate("calls") == calls
    with page.expect_response("**/ui/state"):
        page.evaluate(SET_HIDDEN, False)
    server.client.get("/ui/missing.js", headers=WITH_KEY)
    metrics = server.client.get("/metrics", headers=WITH_KEY).text
    assert 'route="/models/{name}"' in metrics
    assert set(re.findall(r'route="(/ui[^"]*)",status="([23]..|404)"', metrics)) == {("/ui/{file}", "404")}
    wait_until(lambda: "GET /metrics 200" in server.log)
    assert "GET /ui/missing.js 404" in server.log
    assert not re.search(r"GET /ui\S* [23]", server.log)


def test_a_model_with_markup_in_its_name_is_followed_from_loading_to_the_servers_end(browser, tmp_path):
    name = "<b>it's #1?"
    folder = write_files(tmp_path / name, {"handler.py": SLOW_TO_LOAD, "gate": ""})
    with serve(folder, wait=False) as server, open_tab(browser, server.url) as tab:
        tab.open()
        expect(tab.page.get_by_role("navigation")).to_have_text(f"{name}Handler · loading")
        tab.press("Send")
        expect(tab.answer).to_contain_text("Waiting for the model to load")
        (folder / "gate").unlink()
        expect(tab.answer).to_contain_text("HTTP 200")
        assert tab.snippet_answers(tmp_path) == [{"inputs": "Hello!"}] * 2
        server.process.terminate()
        expect(tab.page.get_by_role("alert")).to_have_text("The server cannot be reached.")
        tab.excuse("net::ERR_")


def test_a_models_page_says_why_its_load_restart_or_reload_failed(browser, tmp_path):
    def cause_of(name):
        tab.page.get_by_role("link", name=name).click()
        expect(tab.page.get_by_role("heading", level=1)).to_have_text(name)
        return tab.page.get_by_role("alert")

    settings = write_files(tmp_path, FRAGILE_MODELS) / "models.toml"
    with (
        serve(settings, "--reload", "--exit-on-error=false") as server,
        open_tab(browser, server.url) as tab,
    ):
        server.client.headers.update(WITH_KEY)
        write_files(tmp_path, {"crashed/broken": "", "edited/handler.py": "def ("})
        for name in ("crashed", "lazy"):
            assert server.client.post(f"/models/{name}", json={"inputs": ""}).is_server_error
        tab.open()
        give_key(tab)
        expect(cause_of("net")).to_contain_text("no such net")
        for name in ("lazy", "crashed"):
            expect(cause_of(name)).to_contain_text(f"OSError: <b>no weights in {name}/broken")
        (tmp_path / "crashed/broken").unlink()
        expect(cause_of("edited")).to_contain_text(
            re.compile(r"old version goes on serving.*SyntaxError", re.S)
        )
        expect(tab.page.get_by_role("link", name="edited")).to_contain_text("ready · reload failed")
        assert str(tmp_path) not in server.client.get("/ui/state").text
        limited = server.client.get("/ui/state", headers={"authorization": "Bearer only-lazy"})
        assert limited.json()["load_failures"] == []
        write_files(tmp_path, {"edited/handler.py": FRAGILE})
        for name in ("edited", "crashed"):
            expect(cause_of(name)).to_be_hidden()
        (tmp_path / "edited/broken").touch()
        settings.write_text(settings.read_text().replace('"./edited"', '"./edited"\nenv = { A = "b" }'))
        expect(cause_of("edited")).to_contain_text("Its new settings failed")
        tab.excuse("status of 401")
