"""Real Chromium, driven by Playwright. Set SCREENSHOTS to a folder to keep pictures of the pages."""

import os
import shutil
from pathlib import Path

import pytest

DESKTOP = {"viewport": {"width": 1366, "height": 768}}
PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def chromium():
    """Playwright runs an event loop in this thread, so a module that uses it cannot call `asyncio.run`."""
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback, "--disable-gpu"])


@pytest.fixture
def new_page(chromium):
    """Opens a page in a profile of its own. An exception in its script fails the test."""
    contexts, errors = [], []

    def open_page(url, device=DESKTOP, **options):
        contexts.append(chromium.new_context(**device, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
