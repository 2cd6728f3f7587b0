"""The chat page, in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect
from support import serve, talker, template

CODE = "print('<b>')"
MARKDOWN = f"A **bold** word, <img src=x onerror=alert(1)>.\n\n```python\n{CODE}\n```\n"


@pytest.fixture(scope="module")
def server():
    flags = ["--reasoning-budget", "6", "-n", "40", "--spec-draft-n-min", "2", "--temp", "0"]
    with serve("-m", talker(), "--chat-template-file", template("C"), *flags) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """It fails the test if it throws, or asks anything of another host."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )
    page.goto(server.url)
    yield page
    context.close()
    assert not faults


def press(page, label):
    page.get_by_role("button", name=label, exact=True).last.click()


def finish(page, action):
    """The body of the request that `action` makes, once it has been answered."""
    with page.expect_request_finished(
        lambda request: request.url.endswith("/chat/completions"), timeout=60_000
    ) as sent:
        action()
    expect(page.locator("#send")).to_be_visible()
    return sent.value.post_data_json


def say(page, text):
    page.fill("#prompt", text)
    return finish(page, lambda: page.press("#prompt", "Enter"))


def add_to_requests(page, **fields):
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_an_answer_is_sanitised_markdown_with_folded_reasoning_and_its_figures(page):
    add_to_requests(page, grammar=f"root ::= {json.dumps(MARKDOWN)}", max_tokens=99)
    say(page, "Show me")
    expect(page.locator(".markdown pre")).to_have_text(CODE)
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.locator(".markdown")).to_contain_text("<img src=x")
    page.locator(".code").get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE + "\n"

    expect(page.locator(".thoughts")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.locator(".thoughts")).to_be_visible()
    expect(page.locator(".figure")).to_contain_text(["tokens/s", "cached", "drafts accepted"])
    page.get_by_role("switch").check()
    assert page.locator(".tokens").text_content() == MARKDOWN and page.locator(".tokens mark").count() > 0


def test_chats_can_be_edited_regenerated_kept_and_deleted(page):
    def contents(body):
        return [message["content"] for message in body["messages"]]

    say(page, "Name a tree.")
    assert len(contents(say(page, "And another?"))) == 3
    assert contents(finish(page, lambda: press(page, "Regenerate")))[2:] == ["And another?"]
    page.get_by_role("button", name="Edit").first.click()
    page.fill(".editor", "Name a river.")
    assert contents(finish(page, lambda: press(page, "Save and send"))) == ["Name a river."]

    press(page, "New chat")
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    press(page, "Name a river.")
    expect(page.locator(".turn")).to_have_count(2)
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator(".delete").click()
    expect(page.locator("#chats li")).to_have_count(0)


def test_settings_reach_the_request_and_an_answer_streams_until_stopped(page):
    press(page, "Settings")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.3")
    page.get_by_label("Most tokens").fill("8000")
    press(page, "Save")
    page.reload()
    add_to_requests(page, ignore_eos=True)
    page.fill("#prompt", "Go on for ever.")
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Send")
    body = sent.value.post_data_json
    assert (body["temperature"], body["max_tokens"], body["messages"][0]["content"]) == (
        0.3,
        8000,
        "Be brief.",
    )
    expect(page.locator(".markdown p").first).to_be_visible()
    press(page, "Stop")
    expect(page.locator(".failure")).to_have_text("Stopped.")


def test_it_fits_a_phone_in_light_and_dark(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "x" * 200)
    assert page.evaluate(
        "[document.body, document.getElementById('scroller')].every(e => e.scrollWidth <= 360)"
    )
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.click("#theme")
    assert background() == light
    expect(page.locator("#new-chat")).to_be_hidden()
    page.click("#menu")
    expect(page.locator("#new-chat")).to_be_visible()


def test_it_asks_for_a_key_and_then_uses_it(page):
    with serve("-m", talker(), "--api-key", "sesame", "-n", "4") as locked:
        page.goto(locked.url)
        expect(page.locator("#notice")).to_contain_text("API key")
        press(page, "Settings")
        page.get_by_label("API key").fill("sesame")
        press(page, "Save")
        expect(page.locator("#model")).to_have_text("talker.gguf")
        say(page, "Hi")
        expect(page.locator(".markdown p")).to_be_visible()
