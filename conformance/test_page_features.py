"""What the chat page shows and offers. These run in headless Chromium."""

import base64
import io
import re

from chat_page import contents
from PIL import Image
from playwright.sync_api import expect
from support import echo_model, mock_hub, serve, stand_in, talker, template

CODE = "def tree():\n    print('<b>')\n"
MARKDOWN = f"""A **bold** word, <img src=x onerror=alert(1)>, and $x^2$, for $5 or $6.

```python
{CODE}```

- [x] Water
- [ ] Prune

| Tree | Age |
|:-:|--:|
| Oak | 40 |

$$\\frac{{1}}{{2}}$$
"""
# Gives files to the page as a browser does when they are pasted or dropped.
HAND_OVER = """([how, name, type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], name, { type }));
  const options = { clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true };
  const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


def hand_over(tab, how, name, kind, data):
    tab.page.evaluate(HAND_OVER, [how, name, kind, base64.b64encode(data).decode()])


def test_an_answer_has_code_maths_tasks_and_tables_and_its_text_stays_text(tab):
    page = tab.page
    tab.say("Show me", MARKDOWN)
    expect(page.locator(".markdown math")).to_have_count(2)
    expect(page.locator(".markdown mfrac")).to_be_visible()
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.locator(".markdown")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator(".markdown")).to_contain_text("for $5 or $6")
    colours = "spans => new Set(spans.map(span => getComputedStyle(span).color)).size"
    assert page.locator(".code pre span").evaluate_all(colours) >= 3
    assert page.locator(".markdown li input").evaluate_all("boxes => boxes.map(box => box.checked)") == [
        True,
        False,
    ]
    expect(page.get_by_role("cell", name="Oak")).to_have_css("text-align", "center")
    expect(page.get_by_role("cell", name="40")).to_have_css("text-align", "right")
    page.locator(".code").get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    expect(page.locator(".figure")).to_contain_text(["tokens/s", "cached", "drafts accepted"])
    page.get_by_role("switch").check()
    assert page.locator(".tokens").text_content() == MARKDOWN and page.locator(".tokens mark").count() > 0


def test_reasoning_shows_while_it_is_written_and_then_folds(open_tab):
    script = "Small pots keep the roots small.\n</think>\n\nBecause of the pot."
    with serve("-m", echo_model(), "--chat-template-file", template("C"), "--temp", "0") as server:
        prompt = server.post("/apply-template", messages=[{"role": "user", "content": script + "\x01"}])[
            "prompt"
        ]
        padding = "\x01" * (513 - server.count(prompt[prompt.index(script) :]))
        tab = open_tab(server.url)
        tab.hold_after(20)
        tab.start(script + padding)
        thoughts = tab.page.locator(".thoughts")
        expect(thoughts).to_contain_text("Small pots")
        expect(thoughts).to_be_visible()
        expect(tab.page.locator("summary")).to_have_text("Thinking…")
        tab.release()
        expect(tab.page.locator(".markdown")).to_have_text("Because of the pot.")
        expect(thoughts).to_be_hidden()
        tab.page.get_by_text("Reasoning", exact=True).click()
        expect(thoughts).to_be_visible()
        expect(thoughts).to_have_text("Small pots keep the roots small.")


def test_a_long_prompt_has_a_bar_and_the_context_a_gauge(tab):
    tab.hold_after(3)
    tab.start("leaf " * 1000)
    expect(tab.page.locator(".progress")).to_contain_text(
        re.compile(r"Reading the prompt: \d+ of 10\d\d tokens")
    )
    assert tab.page.locator(".progress progress").evaluate("bar => bar.position") < 1
    tab.release()
    expect(tab.page.locator("#context-text")).to_have_text(re.compile(r"1,0\d\d of 2,048 tokens"))
    expect(tab.page.locator(".progress")).to_be_hidden()


def test_chats_are_renamed_searched_exported_deleted_and_imported(tab, tmp_path):
    page, titles = tab.page, tab.page.locator("#chats .title")
    tab.say("Q1", "Köln has trees")
    tab.press("New chat")
    tab.say("Q2", "A2")
    for name, key in [("Dropped", "Escape"), ("Trees", "Enter")]:
        tab.press("Rename “Q1”")
        page.keyboard.type(name)
        page.keyboard.press(key)
    expect(tab.button("Trees")).to_be_focused()
    page.fill("#search", "koln")
    expect(titles).to_have_text(["Trees"])
    page.fill("#search", "")

    with page.expect_download() as download:
        tab.press("Export")
    download.value.save_as(exported := tmp_path / "chats.json")
    page.once("dialog", lambda dialog: dialog.accept())
    tab.press("Delete “Trees”")
    expect(titles).to_have_text(["Q2"])
    (tmp_path / "cut.json").write_text(exported.read_text()[:-9])
    page.set_input_files("#import-file", tmp_path / "cut.json")
    expect(page.locator("#notice")).to_contain_text("cut.json is not a file of chats")
    page.set_input_files("#import-file", exported)
    expect(titles).to_have_text(["Q2", "Trees"])
    page.reload()
    tab.press("Trees")
    tab.expect_thread("Q1", "Köln has trees")


def test_text_files_go_with_a_message_and_what_cannot_be_read_is_named(tab):
    hand_over(tab, "drop", "notes.txt", "text/plain", "Grüße\r\n```\r\n".encode("utf-16"))
    expect(tab.page.locator("#attachments")).to_contain_text("notes.txt")
    hand_over(tab, "drop", "paper.pdf", "application/pdf", b"%PDF-1.7")
    expect(tab.page.locator("#notice")).to_contain_text("paper.pdf is not a picture, nor text")
    hand_over(tab, "paste", "red.png", "image/png", red_picture())
    expect(tab.page.locator("#notice")).to_contain_text("reads only text")
    tab.page.reload()
    assert contents(tab.say("Sum up")) == ["notes.txt:\n````\nGrüße\n```\n````\n\nSum up"]
    expect(tab.page.locator("#attachments")).to_be_hidden()


def red_picture():
    Image.new("RGB", (300, 200), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_pasted_picture_is_seen(open_tab):
    flags = ["--image-max-tokens", "64", "--temp", "0", "-n", "12"]
    with serve("-hf", "HuggingFaceTB/SmolVLM-256M-Instruct", *flags) as server:
        tab = open_tab(server.url)
        hand_over(tab, "paste", "red.png", "image/png", red_picture())
        expect(tab.page.locator("#attachments img")).to_be_visible()
        tab.say("What colour is this image?")
        expect(tab.page.locator(".markdown")).to_contain_text("red", ignore_case=True)
        expect(tab.page.locator(".turn img")).to_have_js_property("naturalWidth", 300)


def test_a_model_is_downloaded_and_chosen(open_tab, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/talker.gguf").symlink_to(talker())
    tiny, name = stand_in("shaped", "tiny", "--type", "q2_0").read_bytes(), "tiny-Q2_0.gguf"
    with (
        mock_hub("someone/tiny", [name], name, tiny) as hub,
        serve(
            "--models-dir",
            tmp_path / "models",
            "-n",
            "4",
            HF_ENDPOINT=hub,
            HF_HUB_CACHE=str(tmp_path / "hub"),
        ) as server,
    ):
        tab = open_tab(server.url)
        tab.press("Get a model")
        expect(tab.page.locator("#published")).to_contain_text("bonsai-2:4b")
        for repository, words in [("someone/missing", "someone/missing"), ("someone/tiny", "is ready")]:
            tab.page.fill("#download-name", repository)
            tab.press("Download")
            expect(tab.page.locator("#download")).to_be_hidden()
            expect(tab.page.locator("#download-status")).to_contain_text(words)
        expect(tab.page.locator("#download-progress")).to_have_js_property("position", 1)
        tab.page.keyboard.press("Escape")
        expect(tab.button("Get a model")).to_be_focused()
        assert "tiny" in tab.say("Hi")["model"]
        tab.page.select_option("#model", "talker")
        tab.page.reload()
        expect(tab.page.locator("#model")).to_have_value("talker")
        assert tab.say("Hi again")["model"] == "talker"


def test_it_fits_a_phone_in_light_and_dark(tab):
    page = tab.page

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    def small_targets():
        return page.locator(
            "button, select, summary, label, textarea, input:not([type=checkbox])"
        ).evaluate_all(
            """all => all.filter(one => one.checkVisibility({visibilityProperty: true}))
                .filter(one => Math.min(one.offsetWidth, one.offsetHeight) < 44).map(one => one.outerHTML)"""
        )

    page.set_viewport_size({"width": 360, "height": 640})
    tab.say("x" * 200, MARKDOWN)
    tab.finish(lambda: tab.press("Regenerate"))
    expect(page.locator(".markdown mfrac")).to_be_visible()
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
    tab.press("Settings")
    assert small_targets() == []
    page.get_by_label("Temperature").fill("1.9")
    expect(tab.button("Cancel")).to_be_in_viewport()
    tab.press("Cancel")
    tab.press("Settings")
    expect(page.get_by_label("Temperature")).to_have_value("")
    for focused in ["#open-settings", "#menu"]:
        page.keyboard.press("Escape")
        expect(page.locator(focused)).to_be_focused()
    expect(page.locator("#new-chat")).to_be_hidden()
