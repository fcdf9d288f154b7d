"""Real Chromium on a real server, with the testing kit as its engine."""

import os
import shutil

import pytest
import web_kit as kit
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


def program(*names):
    """The path of the first of these that is installed."""
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        give_up = pytest.fail if os.environ.get("FORERUN_TEST_ALL") == "1" else pytest.skip
        give_up(f"there is no {names[0]} on the PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture(scope="module")
def url():
    with kit.serving() as url:
        yield url


@pytest.fixture
def patient(local, monkeypatch):
    """The kit's time jumps only for one who waits for a run."""
    monkeypatch.setattr("forerun.testing.engine._QUIET_SECONDS", 1e9)


@pytest.fixture
def page(browser, url, patient):
    context, faults = browser.new_context(base_url=url), []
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
