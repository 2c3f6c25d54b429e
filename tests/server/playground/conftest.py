"""The playground, in a real browser."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from server.playground.page import LAN

from forerun.engine.step import EngineCore

# The first is the same engine without the browser's own windows, which cost more than the page does.
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--no-proxy-server"]
FLAGS += [f"--host-resolver-rules=MAP {LAN} 127.0.0.1"]
PATIENCE = 120_000  # milliseconds


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def device():
    """A test may parametrize it, with the arguments of a browser's context."""
    return {}


@pytest.fixture
def context(browser, device):
    context = browser.new_context(reduced_motion="reduce", **device)  # each frame is drawn in software
    context.set_default_timeout(PATIENCE)
    yield context
    context.close()


@pytest.fixture
def visit(context):
    """Every visit must ask nothing of another origin, and break neither a script nor the page's policy."""
    urls, faults, origins = [], [], ["data:"]

    def visit(server, host="127.0.0.1", query="", **settings):
        page = context.new_page()
        origins.append(origin := f"http://{host}:{server.port}/")
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(origin + query)
        for label, value in settings.items():
            page.get_by_label(label.replace("_", " ")).fill(str(value))
        return page

    yield visit
    assert urls
    assert [url for url in urls if not url.startswith(tuple(origins))] == faults == []


@pytest.fixture
def steps(scripted, monkeypatch):
    """The engine takes only the steps that are released, as if it were paused between them."""
    allowed, step = threading.Semaphore(0), EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda engine: allowed.acquire() and step(engine))
    yield allowed
    allowed.release(100_000)
