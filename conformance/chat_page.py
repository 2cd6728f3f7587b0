"""What the tests of the chat page share. The server is real; the tests only set its pace and its words."""

import json

from playwright.sync_api import expect

# Holds an answer after `window.linesLeft` more lines of its stream, and adds `window.fields` to requests.
GATE = """
Object.assign(window, { linesLeft: Infinity, fields: {}, sent: [] });
const realFetch = window.fetch;
window.fetch = async (route, options) => {
  if (!String(route).endsWith("chat/completions")) return realFetch(route, options);
  const body = JSON.parse(options.body);
  window.sent.push(body);
  options.body = JSON.stringify({ ...body, ...window.fields });
  const response = await realFetch(route, options);
  if (!response.ok) return response;
  const gate = new TransformStream({
    async transform(text, controller) {
      for (const line of text.split(/(?<=\\n\\n)/)) {
        while (window.linesLeft <= 0 && !options.signal.aborted) await new Promise((go) => setTimeout(go, 5));
        options.signal.throwIfAborted();
        window.linesLeft -= 1;
        controller.enqueue(new TextEncoder().encode(line));
      }
    },
  });
  return new Response(response.body.pipeThrough(new TextDecoderStream()).pipeThrough(gate));
};
"""


class Tab:
    def __init__(self, page):
        self.page = page

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True)

    def press(self, label):
        self.button(label).last.click()

    def script(self, answer):
        """What the model says from now on."""
        self.add_fields(grammar=f"root ::= {json.dumps(answer, ensure_ascii=False)}", max_tokens=999)

    def add_fields(self, **fields):
        self.page.evaluate("fields => { window.fields = fields }", fields)

    def hold_after(self, lines):
        self.page.evaluate("lines => { window.linesLeft = lines }", lines)

    def release(self):
        self.page.evaluate("window.linesLeft = Infinity")

    def start(self, text):
        self.page.fill("#prompt", text)
        self.page.press("#prompt", "Enter")

    def finish(self, action):
        """The body of the request that `action` makes, once it has been answered."""
        with self.page.expect_request("**/chat/completions"):
            action()
        expect(self.page.locator("#send")).to_be_visible()
        return self.page.evaluate("window.sent.at(-1)")

    def say(self, text, answer=None):
        if answer:
            self.script(answer)
        return self.finish(lambda: self.start(text))

    def expect_thread(self, *texts):
        expect(self.page.locator(".bubble, .markdown")).to_have_text(list(texts))


def contents(body):
    return [message["content"] for message in body["messages"]]
