"""The playground in a real Chromium, watched for anything that a user's browser should never do."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'
# What a shell or Python would act on, if it were not quoted.
AWKWARD = "it's \"$HOME\" `id` $(id) \\n %s! é\N{SNOWMAN} '\x7f\u202e)"

_NO_BACKGROUND_NETWORKING = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)
_PATIENCE_MS = 30_000
_FORGET_EARLIER_VISITS = """
    if (location.search && window.name !== location.search) sessionStorage.clear();
    window.name = location.search;
"""


@contextmanager
def chromium():
    """Playwright keeps an event loop running in this thread meanwhile, so `asyncio.run` cannot be used."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=_PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_NO_BACKGROUND_NETWORKING) as browser,
    ):
        yield browser


class Tab:
    def __init__(self, page, root):
        self.page = page
        self.root = root
        self.view = page.locator(".view:visible")
        self.answer = self.view.get_by_role("region", name="Answer")
        self._visits = itertools.count()
        self.urls = []
        self.complaints = []
        page.add_init_script(_FORGET_EARLIER_VISITS)
        page.on("request", lambda request: self.urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: self.complaints.append(error.stack))
        page.on(
            "console", lambda line: line.type in ("error", "warning") and self.complaints.append(line.text)
        )

    def open(self, model=""):
        """The query makes it a new load with an empty storage, and not a move within the page."""
        self.page.goto(f"{self.root}/ui?{next(self._visits)}#{model}")

    def check(self):
        complaints, urls = self.complaints[:], self.urls[:]
        del self.complaints[:], self.urls[:]
        assert self.page.evaluate("window.ran") is None
        assert complaints == []
        origin = "/".join(self.root.split("/")[:3])
        # Chromium draws a player's controls from data: URLs.
        assert [url for url in urls if not url.startswith((f"{origin}/", "data:"))] == []

    def press(self, name):
        self.view.get_by_role("button", name=name, exact=True).click()

    def pick(self, name, file):
        with self.page.expect_file_chooser() as chooser:
            self.press(name)
        chooser.value.set_files(file)

    def send(self):
        """For a handler or a Triton model, whose answer is to be a success."""
        with self.page.expect_response(lambda response: response.request.method == "POST"):
            self.press("Send")
        expect(self.answer).to_contain_text("HTTP 200")

    @contextmanager
    def changing_state(self, change):
        """Meanwhile `change` is given each list of models that the page polls, and returns another."""

        def answer(route):
            state = route.fetch().json()
            route.fulfill(json=state | {"models": change(state["models"])})

        self.page.route("**/ui/state", answer)
        try:
            yield
        finally:
            self.page.unroute_all(behavior="wait")

    def tab_to(self, target):
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {target}")

    def excuse(self, cause):
        """Chromium itself logs each request that fails, and here one was due."""
        self.complaints[:] = [line for line in self.complaints if cause not in line]

    def snippet(self, language):
        self.press(language)
        return self.view.get_by_label("Snippet").text_content()

    def run_snippets(self, folder, **variables):
        """What each printed, or else wrote to its file."""
        results = []
        for language, program in (("curl", "bash"), ("Python", sys.executable)):
            environment = {**os.environ, "no_proxy": "127.0.0.1", **variables}
            command = [program, "-c", snippet := self.snippet(language)]
            assert snippet.replace("\n", "").isprintable()  # a terminal would take the rest for keys
            run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=60)
            assert run.returncode == 0, run.stderr
            results.append(run.stdout or (folder / "answer.bin").read_bytes())
            (folder / "answer.bin").unlink(missing_ok=True)
        return results

    def snippet_answers(self, folder, **variables):
        return [json.loads(output) for output in self.run_snippets(folder, **variables)]


@contextmanager
def open_tab(browser, root):
    with browser.new_context() as context:
        context.set_default_timeout(_PATIENCE_MS)
        tab = Tab(context.new_page(), root)
        yield tab
        tab.check()
