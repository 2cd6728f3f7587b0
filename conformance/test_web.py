"""The WebAssembly package, under Node and in headless Chromium. It must have been built."""

import json
import os
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect
from support import BINARY, RANDOM, ROOT, serve, stand_in, twin

WEB = ROOT / "web"
# Long enough to fill a KVarN tile after the sink.
PROMPT = [3 + 7 * index % 200 for index in range(261)]


def scores(model, **options):
    command = ["node", WEB / "test/scores.js", model, json.dumps(options), json.dumps(PROMPT)]
    return json.loads(subprocess.check_output(command))


def test_the_package_under_node():
    variables = os.environ | {"SHOHIN_MODEL": str(twin("q2_0"))}
    subprocess.run(["node", "--test", WEB / "test/package.test.js"], env=variables, check=True)


@pytest.mark.parametrize(
    ("shape", "packing", "kv_type"),
    [
        ("tiny --type q1_0", "q1_0", "f16"),
        ("tiny --type q2_0", "q2_0", "kvarn3"),
        ("tiny --type q2_0", "q4_0", "q4_0"),
        ("tiny --type q2_0", "q8_0", "q8_0"),
        ("tiny --type q2_0", "f16", "f16"),
        ("tiny-hybrid --type q2_0 --hadamard 256", "q2_0", "f16"),
    ],
)
def test_simd_gives_the_plain_kernels_bits_and_stays_close_to_native(shape, packing, kv_type, tmp_path):
    model = tmp_path / "model.gguf"
    subprocess.run([BINARY, "quantize", stand_in("shaped", *shape.split()), model, packing], check=True)
    fast = scores(model, kvType=kv_type)
    assert fast == scores(model, kvType=kv_type, isa="portable", speculation=False)

    tokens, gaps = [token for token, _ in fast], []
    with serve("-m", model, "-ctk", kv_type, "-ctv", kv_type) as server:
        for index, (token, logprob) in enumerate(fast):
            answer = server.post("/completion", prompt=PROMPT + tokens[:index], n_predict=1, n_probs=50)
            top = answer["completion_probabilities"][0]["top_logprobs"]
            gaps += [abs(next(entry["logprob"] for entry in top if entry["id"] == token) - logprob)]
    print(f"{shape} as {packing}, {kv_type}: mean gap {np.mean(gaps):.2g}")
    assert np.mean(gaps) < RANDOM


@pytest.fixture
def site(tmp_path):
    (tmp_path / "web").symlink_to(WEB)
    (tmp_path / "twin.gguf").symlink_to(twin("q2_0"))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_twin_talks_in_the_example_page(browser, site):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    # The page draws its seeds with this.
    page.context.route(
        "**/worker.js",
        lambda route: route.fulfill(
            content_type="text/javascript",
            body="Math.random = () => 0;" + (WEB / "example/worker.js").read_text(),
        ),
    )
    page.goto(f"{site}/web/example/")
    status, answer = page.locator("#status"), page.locator(".assistant").last

    def enter(field, text):
        page.fill(field, text)
        page.press(field, "Enter")

    enter("#url", "/absent.gguf")
    expect(status).to_contain_text("HTTP 404")
    enter("#url", "/twin.gguf")
    expect(page.locator("#progress")).to_be_visible()
    expect(status).to_contain_text("Ready: llama, Q2_0")
    assert page.evaluate("document.getElementById('progress').value") == 1 and len(page.workers) == 1

    enter("#prompt", "What is the capital of France? Answer in one sentence.")
    expect(answer).to_contain_text("Paris")
    expect(status).to_contain_text("; 0 of the prompt's reused")
    enter("#prompt", "Now write a very long story about it.")
    expect(answer).not_to_be_empty()
    page.click("#stop")
    expect(status).to_have_text("Stopped.")
    expect(page.locator("#send")).to_be_enabled()
    page.close()
    assert not faults
