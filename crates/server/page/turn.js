// How one turn of a chat is shown.

import { button, copyButton, make } from "./dom.js";
import { renderMarkdown } from "./server.js";
import { textOf } from "./store.js";

/** @import { Pieces, Turn } from "./store.js" */

/** The server's cores are for the model, so a growing answer is rendered no more often than this. */
const RENDER_PAUSE_MS = 100;

/**
 * @param {Turn} turn
 * @param {(text: string) => void} resend
 */
export function userTurn(turn, resend) {
  const element = make("article", { className: "turn user" });
  const text = textOf(turn.content);
  const footer = (/** @type {Node[]} */ ...buttons) =>
    make("div", { className: "footer" }, make("div", { className: "actions" }, ...buttons));
  const show = () =>
    element.replaceChildren(
      make("div", { className: "bubble" }, text),
      footer(
        copyButton(() => text),
        button("Edit", edit),
      ),
    );
  const edit = () => {
    const editor = make("textarea", { className: "editor", value: text, ariaLabel: "Edit your message" });
    const save = button("Save and send", () => editor.value.trim() && resend(editor.value), "primary");
    element.replaceChildren(editor, footer(button("Cancel", show), save));
    editor.focus();
  };
  show();
  return element;
}

export class Answer {
  #turn;
  #summary = make("summary");
  #thoughts = make("div", { className: "thoughts" });
  #reasoning = make("details", { className: "reasoning" }, this.#summary, this.#thoughts);
  #markdown = make("div", { className: "markdown" });
  #tokens = make("div", { className: "tokens" });
  #ending = make("div", { className: "failure" });
  #figures = [0, 1, 2].map(() => make("span", { className: "figure" }));
  #switch = make("input", { type: "checkbox", role: "switch", onchange: () => this.update() });
  #rendered = "";
  #isRendering = false;

  /**
   * @param {Turn} turn
   * @param {() => void} regenerate
   */
  constructor(turn, regenerate) {
    this.#turn = turn;
    const actions = make(
      "div",
      { className: "actions" },
      copyButton(() => textOf(turn.content)),
      button("Regenerate", regenerate),
    );
    const label = make("label", { className: "switch" }, this.#switch, "Colour drafted tokens");
    const footer = make("div", { className: "footer" }, ...this.#figures, label, actions);
    this.element = make(
      "article",
      { className: "turn assistant" },
      this.#reasoning,
      this.#markdown,
      this.#tokens,
      this.#ending,
      footer,
    );
    this.update();
  }

  /** @param {{processed: number, total: number}} progress */
  showProgress({ processed, total }) {
    this.#figures[0].textContent = `Reading the prompt: ${Math.floor((100 * processed) / total)}%`;
  }

  update() {
    const { content, reasoning, timings, ending } = this.#turn;
    const coloured = this.#switch.checked;
    this.#reasoning.hidden = reasoning.length === 0;
    this.#summary.textContent = content.length > 0 || ending ? "Reasoning" : "Thinking…";
    this.#thoughts.replaceChildren(...(coloured ? marked(reasoning) : [textOf(reasoning)]));
    this.#tokens.replaceChildren(...(coloured ? marked(content) : []));
    this.#markdown.hidden = coloured;
    this.#ending.textContent = ending ?? "";
    if (timings) {
      const [rate, cached, drafts] = this.#figures;
      rate.textContent = `${timings.predicted_per_second.toFixed(1)} tokens/s`;
      cached.textContent = `${timings.cache_n} cached`;
      drafts.textContent = `${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`;
    }
    this.#render();
  }

  async #render() {
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#rendered !== textOf(this.#turn.content)) {
      this.#rendered = textOf(this.#turn.content);
      try {
        this.#markdown.innerHTML = await renderMarkdown(this.#rendered);
        this.#markdown.querySelectorAll("pre").forEach(frameCode);
      } catch {
        this.#markdown.replaceChildren(make("div", { className: "tokens" }, this.#rendered));
      }
      await new Promise((resume) => setTimeout(resume, RENDER_PAUSE_MS));
    }
    this.#isRendering = false;
  }
}

/** @param {Pieces} pieces */
function marked(pieces) {
  return pieces.map(([text, drafted]) => (drafted ? make("mark", {}, text) : text));
}

/** @param {HTMLPreElement} block */
function frameCode(block) {
  const language = block.firstElementChild?.className.replace("language-", "") ?? "";
  const bar = make(
    "div",
    { className: "code-bar" },
    make("span", {}, language),
    copyButton(() => block.textContent ?? ""),
  );
  const frame = make("div", { className: "code" }, bar);
  block.replaceWith(frame);
  frame.append(block);
}
