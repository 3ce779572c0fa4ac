"""A browser for each module, so that its event loop has gone before any other test runs."""

import pytest

pytest.register_assert_rewrite("tests.playground.pages")


@pytest.fixture(scope="module")
def browser():
    from tests.playground.pages import chromium

    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def shared_tab(browser, server):
    from tests.playground.pages import open_tab

    with open_tab(browser, server.url) as opened:
        yield opened


@pytest.fixture
def tab(shared_tab):
    """`open` is much quicker than opening a tab, and forgets as much."""
    shared_tab.page.set_viewport_size({"width": 1280, "height": 900})
    shared_tab.page.emulate_media(color_scheme="light")
    yield shared_tab
    shared_tab.check()
