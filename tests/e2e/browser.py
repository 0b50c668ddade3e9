"""A real Chromium, found on PATH, that can reach nothing but files and loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.e2e.programs import HOST

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        raise RuntimeError("Chromium is not on PATH. On Debian: apt-get install chromium")
    # Jaeger's UI asks an outside host for its icon font.
    flags = [f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


def open_report(page, path):
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
