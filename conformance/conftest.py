import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The suite is about the CPU, unless a test says otherwise.
os.environ["SHOHIN_DEVICE"] = "cpu"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM", shutil.which("chromium")))
