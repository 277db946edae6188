"""The system's Chromium, driven by Playwright and kept off the network."""

import contextlib
import shutil

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


def find_chromium():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextlib.asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    path = find_chromium()
    assert path, f"None of {', '.join(NAMES)} is on PATH. On Debian: apt-get install chromium"
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser
