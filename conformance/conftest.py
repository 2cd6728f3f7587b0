import os
import shutil

import pytest
from chat_page import GATE, Tab
from playwright.sync_api import expect, sync_playwright
from support import serve, talker

# The suite is about the CPU, unless a test says otherwise.
os.environ["SHOHIN_DEVICE"] = "cpu"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM", shutil.which("chromium")))


@pytest.fixture(scope="module")
def talker_server():
    with serve("-m", talker(), "-c", "2048", "-n", "12", "--spec-draft-n-min", "2", "--temp", "0") as server:
        yield server


@pytest.fixture
def open_tab(browser):
    """Opens tabs of one browser. The test fails if one throws, or asks anything of another host."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.add_init_script(GATE)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )

    def open_tab(url):
        page = context.new_page()
        page.goto(url)
        return Tab(page)

    yield open_tab
    context.close()
    assert not faults


@pytest.fixture
def tab(open_tab, talker_server):
    tab = open_tab(talker_server.url)
    expect(tab.page.locator("#model")).to_contain_text("talker")
    return tab
