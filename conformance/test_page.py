"""The chat page never loses text. These run in headless Chromium."""

import json

import pytest
from chat_page import contents
from playwright.sync_api import expect
from support import serve, talker

COUNTING = " ".join(str(number) for number in range(40))


def three_exchanges(tab):
    for number in "123":
        tab.say(f"Q{number}", f"A{number}")
    return ["Q1", "A1", "Q2", "A2", "Q3", "A3"]


def edit_first(tab, text):
    tab.button("Edit").first.click()
    tab.page.locator(".editor").first.fill(text)
    tab.press("Save and send")


def start_and_hold(tab, text="Count."):
    tab.script(COUNTING)
    tab.hold_after(12)
    tab.start(text)
    expect(tab.page.locator(".markdown").last).to_contain_text("0 1 2")


def test_regenerating_and_editing_make_branches(tab):
    first = three_exchanges(tab)
    tab.script("Other")
    assert contents(tab.finish(tab.button("Regenerate").first.click)) == ["Q1"]
    tab.expect_thread("Q1", "Other")
    tab.press("Previous version")
    tab.expect_thread(*first)
    expect(tab.button("Previous version")).to_be_focused()

    assert contents(tab.finish(lambda: edit_first(tab, "Edited"))) == ["Edited"]
    tab.page.reload()
    tab.expect_thread("Edited", "Other")
    tab.press("Previous version")
    tab.expect_thread("Q1", "Other")
    tab.press("Previous version")
    tab.expect_thread(*first)


def test_with_the_server_down_nothing_changes(open_tab):
    with serve("-m", talker()) as server:
        tab = open_tab(server.url)
        thread = three_exchanges(tab)
        tab.expect_thread(*thread)
    tab.finish(tab.button("Regenerate").first.click)
    expect(tab.page.locator("#notice")).to_contain_text("cannot be reached")
    tab.expect_thread(*thread)
    tab.finish(lambda: edit_first(tab, "Edited"))
    expect(tab.page.locator(".editor").first).to_have_value("Edited")
    tab.page.keyboard.press("Escape")
    tab.expect_thread(*thread)
    expect(tab.button("Next version")).to_have_count(0)


def test_two_tabs_keep_and_show_each_others_exchanges(tab, open_tab):
    tab.say("Q1", "A1")
    other = open_tab(tab.page.url)
    other.expect_thread("Q1", "A1")
    tab.say("Q2", "A2")
    other.expect_thread("Q1", "A1", "Q2", "A2")
    assert contents(other.say("Q3", "A3")) == ["Q1", "A1", "Q2", "A2", "Q3"]
    other.page.reload()
    for each in [tab, other]:
        each.expect_thread("Q1", "A1", "Q2", "A2", "Q3", "A3")


def test_an_answer_goes_on_while_another_chat_is_open(tab):
    start_and_hold(tab)
    tab.press("New chat")
    expect(tab.page.locator("#welcome")).to_be_visible()
    tab.release()
    tab.say("Hi", "Hello")
    tab.press("Count.")
    tab.expect_thread("Count.", COUNTING)


@pytest.mark.parametrize("closes", [False, True])
def test_an_answer_that_loses_its_tab_is_interrupted_and_can_be_continued(tab, open_tab, closes):
    start_and_hold(tab)
    if closes:
        tab.page.close(run_before_unload=True)
        tab = open_tab(tab.page.url)
    else:
        tab.page.reload()
    expect(tab.page.locator(".failure")).to_have_text("Interrupted.")
    expect(tab.page.locator("#notice")).to_be_hidden()
    question, begun = contents(tab.finish(lambda: tab.press("Continue")))
    assert question == "Count." and begun.startswith("0 1 2") and COUNTING.startswith(begun)
    expect(tab.page.locator(".markdown")).to_contain_text(begun)
    expect(tab.page.locator(".markdown")).not_to_have_text(begun)


def test_a_draft_stays_with_its_chat(tab):
    tab.say("Q1", "A1")
    prompt = tab.page.locator("#prompt")
    prompt.fill("Half a thought")
    tab.press("New chat")
    expect(prompt).to_have_value("")
    prompt.fill("Another")
    tab.page.reload()
    expect(prompt).to_have_value("Another")
    tab.press("Q1")
    expect(prompt).to_have_value("Half a thought")


def test_a_double_click_sends_once_and_a_later_click_stops(tab):
    tab.script(COUNTING)
    tab.hold_after(12)
    tab.page.fill("#prompt", "Count.")
    tab.button("Send").dblclick(delay=60)
    expect(tab.page.locator(".markdown")).to_contain_text("0 1 2")
    assert tab.page.evaluate("window.sent.length") == 1
    expect(tab.page.locator(".failure")).to_be_hidden()
    tab.press("Stop")
    expect(tab.page.locator(".failure")).to_have_text("Stopped.")
    expect(tab.page.locator("#prompt")).to_be_focused()


def test_every_click_on_copy_copies_while_code_streams(tab):
    tab.script("```python\n" + "".join(f"x{line} = {line}\n" for line in range(60)) + "```")
    tab.hold_after(16)
    tab.start("Write code.")
    code, copy = tab.page.locator(".code pre"), tab.page.locator(".code button")
    expect(code).to_contain_text("x0")
    for _ in range(16):
        tab.page.evaluate("navigator.clipboard.writeText('')")
        before = code.text_content()
        copy.hover()
        tab.page.mouse.down()
        tab.hold_after(12)
        expect(code).not_to_have_text(before)
        tab.page.mouse.up()
        tab.page.wait_for_function("async () => (await navigator.clipboard.readText()).startsWith('x0 = 0')")


def test_a_refused_key_can_be_mended(open_tab):
    with serve("-m", talker(), "--api-key", "sesame") as locked:
        tab = open_tab(locked.url)
        notice, key = tab.page.locator("#notice"), tab.page.locator("#key")
        expect(notice).to_contain_text("needs an API key")
        for wrong, words in [("barley", "was refused."), ("“sesame”", "curly quotes")]:
            key.fill(wrong)
            key.press("Enter")
            expect(notice).to_contain_text(words)
        key.fill(" sesame ")
        key.press("Enter")
        expect(key).to_be_hidden()
        tab.say("Hi", "Hello")
        tab.expect_thread("Hi", "Hello")


def test_settings_are_read_rightly_or_refused_at_their_field(tab):
    tab.press("Settings")
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Temperature").fill("0,7")
    for label, bad, good in [("Seed", "1" * 23, "42"), ("Token limit", "1,000", "5"), ("Top-p", "2", "")]:
        field = tab.page.get_by_label(label)
        field.fill(bad)
        tab.press("Save")
        expect(field).to_be_focused()
        expect(tab.page.locator("#settings .failure")).to_contain_text("number from")
        field.fill(good)
    tab.press("Save")
    tab.page.reload()
    body = tab.say("Hi")
    assert (body["temperature"], body["seed"], body["max_tokens"]) == (0.7, 42, 5)
    assert contents(body) == ["Be brief.", "Hi"] and "top_p" not in body


def test_a_text_that_is_too_long_says_what_to_do_and_is_not_sent_again(tab):
    tab.say("Q1", "A1")
    tab.say("word " * 3000)
    expect(tab.page.locator(".failure").last).to_contain_text("Edit it to be shorter, or start a new chat")
    assert contents(tab.say("hi", "Hello")) == ["Q1", "A1", "hi"]
    expect(tab.page.locator(".bubble").nth(1)).to_contain_text("word " * 2999)


def test_what_version_0_1_stored_opens_whole(tab):
    def turn(role, text, **more):
        return {"role": role, "content": [[text, False]] if text else [], "reasoning": []} | more

    timings = {"predicted_per_second": 12.5, "cache_n": 7, "draft_n": 4, "draft_n_accepted": 3}
    answer = turn(
        "assistant", "", content=[["An ", False], ["oak", True]], reasoning=[["Hm.", False]], timings=timings
    )
    turns = [
        turn("user", "Name a tree."),
        answer,
        turn("user", "More."),
        turn("assistant", "Elm", ending="Stopped."),
    ]
    failed = [turn("user", "Earlier"), turn("assistant", "", ending="The server cannot be reached.")]
    stored = {
        "shohin.chat.abc": {"id": "abc", "updated": 2000, "turns": turns},
        "shohin.chat.def": {"id": "def", "updated": 1000, "turns": failed},
        "shohin.settings": {
            "system": "Be brief.",
            "temperature": "0.3",
            "top_k": "",
            "key": "",
            "theme": "dark",
        },
    }
    for key, value in stored.items():
        tab.page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, json.dumps(value)])
    tab.page.evaluate("history.replaceState(null, '', '#abc')")
    for _ in range(2):
        tab.page.reload()
        expect(tab.page.locator("#chats .title")).to_have_text(["Name a tree.", "Earlier"])
        tab.expect_thread("Name a tree.", "An oak", "More.", "Elm")
    expect(tab.page.locator(".thoughts").first).to_have_text("Hm.")
    expect(tab.page.locator(".figure")).to_contain_text(["12.5 tokens/s", "7 cached", "3 of 4"])
    expect(tab.page.locator(".failure").last).to_have_text("Stopped.")
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "dark")
    tab.page.get_by_role("switch").first.check()
    expect(tab.page.locator(".tokens mark")).to_have_text("oak")
    body = tab.say("Go on.")
    assert contents(body) == ["Be brief.", "Name a tree.", "An oak", "More.", "Elm", "Go on."]
    assert body["temperature"] == 0.3
    tab.press("Earlier")
    expect(tab.page.locator(".failure")).to_have_text("The server cannot be reached.")
