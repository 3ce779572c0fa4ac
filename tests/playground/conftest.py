"""A browser for each module, so that its event loop has gone before any other test runs."""

import pytest

pytest.register_assert_rewrite("tests.playground.pages")


@pytest.fixture(scope="module")
def browser():
    from tests.playground.pages import chromium

    with chromium() as running:
        yield running


@pytest.fixture
def tab(browser, server):
    from tests.playground.pages import open_tab

    with open_tab(browser, server.url) as opened:
        yield opened
