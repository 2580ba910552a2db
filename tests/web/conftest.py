"""A real browser. Whatever a page logs as an error fails the test."""

import os
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.requirements import QUIET_CHROMIUM, require_chromium

TIMEOUT_MS = int(os.environ.get("WEB_TEST_TIMEOUT_MS", 30_000))


class BrowserErrors:
    """Console errors and uncaught exceptions. Chromium logs each breach of the Content-Security-Policy as one."""

    def __init__(self):
        self._messages, self._allowed = [], []

    def watch(self, page):
        page.on("console", lambda message: message.type == "error" and self._messages.append(message.text))
        page.on("pageerror", lambda error: self._messages.append(f"Uncaught: {error.stack or error}"))

    def allow(self, pattern):
        """Chromium also logs each failed request, so a test that provokes one says so: `allow("status of 401")`."""
        self._allowed.append(pattern)

    def list_unexpected(self):
        return [text for text in self._messages if not any(re.search(pattern, text) for pattern in self._allowed)]


# Playwright keeps an event loop running in this thread, so it must end before other modules' asyncio tests begin.
@pytest.fixture(scope="module")
def browser():
    chromium = require_chromium()
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)


@pytest.fixture
def browser_errors():
    return BrowserErrors()


@pytest.fixture
def context_options():
    """A test overrides some with `@pytest.mark.parametrize("context_options", [{…}])`."""
    return {}


@pytest.fixture
def page(browser, browser_errors, context_options):
    """A tab with empty storage, by default in UTC."""
    defaults = {"viewport": {"width": 1360, "height": 860}, "locale": "en-US", "timezone_id": "UTC"}
    with browser.new_context(**defaults | context_options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("page", browser_errors.watch)
        yield context.new_page()
    assert browser_errors.list_unexpected() == []


@pytest.fixture
def open_console(page):
    """`open_console(domain, "data?series=…")` signs in with that Domain's credential, as a link does."""

    def open_at(domain, path=""):
        page.goto(f"{domain.url}/me/metric/{path}#domain={domain.name}&token={domain.key}")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()

    return open_at
