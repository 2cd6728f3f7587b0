// How one message of a chat is shown. A view lasts as long as its message is on the screen, and is updated in place.

import { branch, isEmpty, resume, runs, statusOf } from "./answers.js";
import { attachmentEntry } from "./attachments.js";
import { button, copyButton, iconButton, isSendKey, make, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { areSettingsUsable } from "./settings.js";
import { changed, readLocal, records, textOf, writeLocal } from "./store.js";
import { changeChat, newMessage } from "./tree.js";

/** @import { Message, Pieces, Status } from "./store.js" */

/** @type {Partial<Record<Status, string>>} */
const ENDINGS = { stopped: "Stopped.", cut: "Cut off at the limit on tokens.", interrupted: "Interrupted." };

/** The arrows between the versions of a message. */
class Versions {
  #count = make("span");
  #arrows = [
    iconButton("‹", "Previous version", () => this.#step(-1)),
    iconButton("›", "Next version", () => this.#step(1)),
  ];
  element = make("div", { className: "versions" }, this.#arrows[0], this.#count, this.#arrows[1]);
  /** @type {Message[]} */
  #versions = [];
  #index = 0;

  /**
   * @param {Message} message
   * @param {Message[]} versions
   */
  update(message, versions) {
    [this.#versions, this.#index] = [versions, versions.indexOf(message)];
    this.element.hidden = versions.length < 2;
    this.element.dataset.parent = message.parent ?? "";
    setText(this.#count, `${this.#index + 1} / ${versions.length}`);
    // A button that is truly disabled would lose the focus.
    this.#arrows[0].ariaDisabled = String(this.#index === 0);
    this.#arrows[1].ariaDisabled = String(this.#index === versions.length - 1);
  }

  /** @param {number} step */
  #step(step) {
    const other = this.#versions[this.#index + step];
    if (!other) return;
    changeChat(other.chat, { shown: other.id });
    const arrows = document.querySelectorAll(
      `.versions[data-parent="${CSS.escape(other.parent ?? "")}"] button`,
    );
    /** @type {HTMLElement | undefined} */ (arrows[step < 0 ? 0 : 1])?.focus();
  }
}

export class Question {
  #message;
  #versions = new Versions();
  #bubble;
  #editor = make("textarea", { className: "editor", ariaLabel: "Edit your message" });
  #edit = button("Edit", () => this.#setEditing(textOf(this.#message.content)));
  #reading;
  #editing = make(
    "div",
    { className: "footer" },
    button("Cancel", () => this.#setEditing(null)),
    button("Save and send", () => this.#resend(), "primary"),
  );

  /** @param {Message} message */
  constructor(message) {
    this.#message = message;
    this.#bubble = make("div", { className: "bubble" }, textOf(message.content));
    this.#reading = make(
      "div",
      { className: "footer" },
      this.#versions.element,
      copyButton(() => textOf(message.content)),
      this.#edit,
    );
    const attachments = make(
      "ul",
      { className: "attachments" },
      ...message.attachments.map((file) => attachmentEntry(file)),
    );
    this.element = make(
      "article",
      { className: "turn user" },
      attachments,
      this.#bubble,
      this.#editor,
      this.#reading,
      this.#editing,
    );
    this.#editor.oninput = () => writeLocal(this.#editKey, { text: this.#editor.value });
    this.#editor.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#setEditing(null);
      if (!isSendKey(event)) return;
      event.preventDefault();
      this.#resend();
    };
  }

  /** An edit that has not been sent is kept, like a draft. */
  get #editKey() {
    return `shohin.edit.${this.#message.id}`;
  }

  /**
   * @param {Message} message
   * @param {Message[]} versions
   */
  update(message, versions) {
    const edit = readLocal(this.#editKey);
    if (edit && this.#editor.value !== edit.text) this.#editor.value = edit.text;
    this.#editor.hidden = this.#editing.hidden = !edit;
    this.#reading.hidden = Boolean(edit);
    this.#bubble.hidden = Boolean(edit) || !textOf(message.content);
    this.#versions.update(message, versions);
  }

  /** @param {string | null} text */
  #setEditing(text) {
    writeLocal(this.#editKey, text === null ? null : { text });
    changed();
    (text === null ? this.#edit : this.#editor).focus();
  }

  async #resend() {
    const { chat, parent, attachments } = this.#message;
    const text = this.#editor.value;
    if ((!text.trim() && attachments.length === 0) || !areSettingsUsable()) return;
    writeLocal(this.#editKey, null);
    const isKept = await branch(
      newMessage({ chat, parent, role: "user", content: [[text, false]], attachments }),
    );
    if (!isKept) this.#setEditing(text);
  }
}

export class Answer {
  #message;
  #versions = new Versions();
  #summary = make("summary");
  #thoughts = make("div", { className: "thoughts" });
  #reasoning = make("details", { className: "reasoning" }, this.#summary, this.#thoughts);
  #progress = make("progress", { ariaLabel: "Reading the prompt" });
  #waiting = make("span");
  #progressRow = make("div", { className: "progress" }, this.#progress, this.#waiting);
  #markdown = new Markdown();
  #tokens = make("div", { className: "tokens" });
  #failure = make("span", { className: "failure" });
  #resume = button("", () => areSettingsUsable() && resume(this.#message), "outlined");
  #ending = make("div", { className: "ending" }, this.#failure, this.#resume);
  #figures = [0, 1, 2].map(() => make("span", { className: "figure" }));
  #switch = make("input", { type: "checkbox", role: "switch", onchange: changed });
  #switchLabel = make("label", { className: "switch" }, this.#switch, "Colour drafted tokens");
  #copy = copyButton(() => textOf(this.#message.content));
  #wasThinking = false;

  /** @param {Message} message */
  constructor(message) {
    this.#message = message;
    const actions = make(
      "div",
      { className: "actions" },
      this.#versions.element,
      this.#copy,
      button("Regenerate", (event) => this.#regenerate(event)),
    );
    const footer = make("div", { className: "footer" }, ...this.#figures, this.#switchLabel, actions);
    const parts = [
      this.#progressRow,
      this.#reasoning,
      this.#markdown.element,
      this.#tokens,
      this.#ending,
      footer,
    ];
    this.element = make("article", { className: "turn assistant" }, ...parts);
  }

  /**
   * @param {Message} message
   * @param {Message[]} versions
   */
  update(message, versions) {
    this.#message = message;
    const status = statusOf(message);
    this.#versions.update(message, versions);
    this.#showText(status);
    this.#showProgress(status);
    this.#copy.hidden = this.#switchLabel.hidden = isEmpty(message);
    this.#ending.hidden = status === "writing" || status === "done";
    setText(this.#failure, this.#ending.hidden ? "" : (ENDINGS[status] ?? message.error ?? ""));
    setText(this.#resume, status === "failed" && isEmpty(message) ? "Retry" : "Continue");
    if (message.timings) {
      const { predicted_per_second: rate = 0, cache_n, draft_n, draft_n_accepted } = message.timings;
      const texts = [
        `${Number(rate).toFixed(1)} tokens/s`,
        `${cache_n} cached`,
        `${draft_n_accepted} of ${draft_n} drafts accepted`,
      ];
      for (const [index, figure] of this.#figures.entries()) setText(figure, texts[index]);
    }
  }

  /** @param {Status} status */
  #showText(status) {
    const { content, reasoning } = this.#message;
    const isColoured = this.#switch.checked;
    const isThinking = status === "writing" && reasoning.length > 0 && content.length === 0;
    // Reasoning unfolds while it is written, and folds again after. In between, it stays as the reader leaves it.
    if (isThinking !== this.#wasThinking) this.#reasoning.open = this.#wasThinking = isThinking;
    this.#reasoning.hidden = reasoning.length === 0;
    setText(this.#summary, isThinking ? "Thinking…" : "Reasoning");
    showPieces(this.#thoughts, isColoured ? reasoning : [[textOf(reasoning), false]]);
    showPieces(this.#tokens, isColoured ? content : []);
    this.#markdown.element.hidden = isColoured;
    this.#markdown.show(textOf(content), status === "writing");
  }

  /** @param {Status} status */
  #showProgress(status) {
    const progress = runs.get(this.#message.id)?.progress;
    this.#progressRow.hidden = status !== "writing" || !(progress || isEmpty(this.#message));
    if (progress) this.#progress.value = progress.processed / progress.total;
    else this.#progress.removeAttribute("value");
    setText(
      this.#waiting,
      progress
        ? `Reading the prompt: ${progress.processed} of ${progress.total} tokens`
        : "Waiting for the model…",
    );
  }

  /** @param {MouseEvent} event */
  #regenerate(event) {
    const question = records.messages.get(this.#message.parent ?? "");
    if (question && event.detail <= 1 && areSettingsUsable()) branch(question);
  }
}

/**
 * @param {HTMLElement} element
 * @param {Pieces} pieces Those that were drafted are marked.
 */
function showPieces(element, pieces) {
  const marks = pieces.filter(([, drafted]) => drafted).length;
  if (element.textContent === textOf(pieces) && element.childElementCount === marks) return;
  element.replaceChildren(...pieces.map(([text, drafted]) => (drafted ? make("mark", {}, text) : text)));
}
