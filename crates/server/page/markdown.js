// Shows an answer's Markdown, which the server renders. As the answer grows, only what has changed is touched, so that
// a selection, or a click on a button, is not lost.

import { copyButton, make } from "./dom.js";
import { askForJson } from "./server.js";

/** The server's cores are for the model. So a growing answer is rendered at most this often, */
const LEAST_PAUSE_MS = 100;
/** and after a pause of so many times as long as the last rendering took. */
const PAUSE_FACTOR = 5;

export class Markdown {
  element = make("div", { className: "markdown" });
  #wanted = "";
  #rendered = "";
  #isRendering = false;
  #isGrowing = false;
  #endPause = () => {};

  /**
   * @param {string} text
   * @param {boolean} isGrowing If not, there is no pause, since a part of the answer would look like all of it.
   */
  async show(text, isGrowing) {
    this.#wanted = text;
    this.#isGrowing = isGrowing;
    if (!isGrowing) this.#endPause();
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#rendered !== this.#wanted) {
      const start = performance.now();
      this.#rendered = this.#wanted;
      morph(this.element, await render(this.#rendered));
      if (!this.#isGrowing) continue;
      const pause = Math.min(2000, Math.max(LEAST_PAUSE_MS, PAUSE_FACTOR * (performance.now() - start)));
      await new Promise((resume) => {
        this.#endPause = () => resume(null);
        setTimeout(resume, pause);
      });
    }
    this.#isRendering = false;
  }
}

/**
 * Without the server, the text is shown as it is.
 * @param {string} text
 */
async function render(text) {
  try {
    const rendered = make("div", { innerHTML: (await askForJson("page/markdown", { text })).html });
    rendered.querySelectorAll("pre").forEach(frameCode);
    return rendered;
  } catch {
    return make("div", {}, make("div", { className: "tokens" }, text));
  }
}

/** @param {HTMLPreElement} block */
function frameCode(block) {
  const language = block.firstElementChild?.className.replace("language-", "") ?? "";
  const frame = make("div", { className: "code" });
  const copy = copyButton(() => frame.querySelector("pre")?.textContent ?? "");
  block.replaceWith(frame);
  frame.append(make("div", { className: "code-bar" }, make("span", {}, language), copy), block);
}

/**
 * Makes the children of `shown` like those of `wanted`.
 * @param {Node} shown
 * @param {Node} wanted
 */
function morph(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild?.remove();
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.appendChild(child);
    else if (old instanceof Text && child instanceof Text && child.data.startsWith(old.data))
      old.appendData(child.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    // A button may be saying "Copied".
    else if (!(old instanceof HTMLButtonElement) && !old.isEqualNode(child)) morph(old, child);
  });
}
