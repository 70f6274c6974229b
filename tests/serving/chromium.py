"""Chromium for the tests of the viewer, the API docs and the annotation report."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PAGE_OPTIONS_BY_DEVICE = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True},
}
requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


@contextlib.contextmanager
def launch_chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


def assert_no_horizontal_overflow(page):
    assert page.evaluate("() => document.documentElement.scrollWidth") <= page.viewport_size["width"]
