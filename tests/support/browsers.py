"""Real browsers on a real server. A test has Chromium and SQLite, and with `everywhere` also Firefox and
PostgreSQL. FORERUN_TEST_BROWSER=firefox gives every test the second pair in place of the first.
"""

import os
import shutil

import pytest
import web_kit as kit
from playwright.sync_api import expect, sync_playwright

from forerun.storage.log.store import open_store

expect.set_options(timeout=30_000)
everywhere = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)

_PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
}
_OFFLINE = {
    "chromium": {"args": ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]},
    # That channel drives a stock Firefox through WebDriver BiDi.
    "firefox": {"channel": "moz-firefox", "firefox_user_prefs": {"network.dns.disabled": True}},
}
# Firefox's BiDi can't emulate these.
_UNEMULATED = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")


@pytest.fixture(scope="module")
def launched():
    """Gives the browser of a name, which it starts on first use."""
    browsers = {}

    def launch(name):
        if not (path := next(filter(None, map(shutil.which, _PROGRAMS[name])), None)):
            give_up = pytest.fail if os.environ.get("FORERUN_TEST_ALL") == "1" else pytest.skip
            give_up(f"there is no {name} on the PATH")
        if name not in browsers:
            browsers[name] = getattr(playwright, name).launch(executable_path=path, **_OFFLINE[name])
        return browsers[name]

    with sync_playwright() as playwright:
        yield launch


@pytest.fixture
def browser(request, launched, monkeypatch):
    name = getattr(request, "param", os.environ.get("FORERUN_TEST_BROWSER", "chromium"))
    if name == "firefox":
        store = request.getfixturevalue("postgres_url")
        monkeypatch.setattr("forerun.testing.engine.Sqlite", lambda path: open_store(store).db)
    return launched(name)


@pytest.fixture(scope="module")
def url():
    with kit.serving() as url:
        yield url


@pytest.fixture
def page(browser, url, local, monkeypatch):
    monkeypatch.setattr("forerun.testing.engine._QUIET_SECONDS", 1e9)  # time jumps only for one who waits
    context, faults = browser.new_context(base_url=url, **_UNEMULATED), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
    page.goto(f"/#token={kit.TOKEN}")
    yield page
    assert page.evaluate("window.hit") is None
    context.close()
    assert faults == [], faults


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def press(scope, name):
    expect(button(scope, name)).to_be_enabled()
    button(scope, name).press("Enter")


def status(page):
    return page.locator("main header .badge").first


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def refreshed(page):
    """Returns once the view has been read again from its start."""
    for _ in range(2):
        with page.expect_response(lambda reply: "/api/runs" in reply.url or "/api/inbox" in reply.url):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
