// The list of chats: searching, renaming and deleting them. On a narrow screen it is a menu.

import { stopAnswersIn } from "./answers.js";
import { forgetDraft } from "./composer.js";
import { button, find, iconButton, make, setChildren, setText } from "./dom.js";
import { changed, records, save, textOf, writeLocal } from "./store.js";
import { changeChat, messagesOf } from "./tree.js";

/** @import { Chat } from "./store.js" */

const search = find("search", HTMLInputElement);
const isNarrow = matchMedia("(max-width: 48rem)");

/** @type {Map<string, Entry>} By the id of their chat. */
let entries = new Map();

class Entry {
  #id;
  #title;
  #field = make("input", { ariaLabel: "Name of the chat", hidden: true });
  #rename = iconButton("✎", "", () => this.#startRenaming(), "rename");
  #delete = iconButton("×", "", () => deleteChat(this.#id), "delete");

  /**
   * @param {string} id
   * @param {(id: string) => void} openChat
   */
  constructor(id, openChat) {
    this.#id = id;
    this.#title = button("", () => openChat(id), "title");
    this.element = make("li", {}, this.#title, this.#field, this.#rename, this.#delete);
    this.#field.onblur = () => this.#endRenaming(true);
    this.#field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      this.#endRenaming(event.key === "Enter");
      this.#title.focus();
    };
  }

  /**
   * @param {Chat} chat
   * @param {boolean} isOpen
   */
  update({ title }, isOpen) {
    setText(this.#title, title);
    this.element.ariaCurrent = String(isOpen);
    this.#rename.ariaLabel = `Rename “${title}”`;
    this.#delete.ariaLabel = `Delete “${title}”`;
  }

  #startRenaming() {
    Object.assign(this.#field, { value: this.#title.textContent, hidden: false });
    this.#title.hidden = true;
    this.#field.select();
    this.#field.focus();
  }

  /** @param {boolean} keepsName */
  #endRenaming(keepsName) {
    if (!this.#title.hidden) return;
    const title = this.#field.value.trim();
    this.#title.hidden = false;
    this.#field.hidden = true;
    if (keepsName && title) changeChat(this.#id, { title });
  }
}

/** @param {string} id */
function deleteChat(id) {
  if (!confirm(`Delete “${records.chats.get(id)?.title}”?`)) return;
  const messages = messagesOf(id).map((message) => message.id);
  stopAnswersIn(id);
  for (const message of messages) writeLocal(`shohin.edit.${message}`, null);
  forgetDraft(id);
  save({}, { chats: [id], messages });
  find("new-chat", HTMLElement).focus();
}

/** @param {string} text */
function folded(text) {
  return text
    .normalize("NFD")
    .replace(/\p{Mn}/gu, "")
    .toLowerCase();
}

/** The chats whose names or messages have what is searched for, the latest first. */
function matchingChats() {
  const wanted = folded(search.value.trim());
  const chats = [...records.chats.values()].sort((a, b) => b.updated - a.updated);
  if (!wanted) return chats;
  const hits = [...records.messages.values()].filter(({ content }) =>
    folded(textOf(content)).includes(wanted),
  );
  const ids = new Set(hits.map((message) => message.chat));
  return chats.filter(({ id, title }) => ids.has(id) || folded(title).includes(wanted));
}

/**
 * @param {string} open The id of the chat that is open.
 * @param {(id: string) => void} openChat
 */
export function showChats(open, openChat) {
  const entryOf = (/** @type {Chat} */ chat) => {
    const entry = entries.get(chat.id) ?? new Entry(chat.id, openChat);
    entry.update(chat, chat.id === open);
    return entry;
  };
  entries = new Map(matchingChats().map((chat) => [chat.id, entryOf(chat)]));
  setChildren(
    find("chats", HTMLElement),
    [...entries.values()].map(({ element }) => element),
  );
}

/** @param {boolean} isOpen */
export function setMenuOpen(isOpen) {
  if (isOpen === document.body.classList.contains("menu-open")) return;
  document.body.classList.toggle("menu-open", isOpen);
  find("main", HTMLElement).inert = isOpen;
  find(isOpen ? "new-chat" : "menu", HTMLElement).focus();
}

search.oninput = changed;
find("menu", HTMLElement).onclick = () => setMenuOpen(true);
find("shade", HTMLElement).onclick = () => setMenuOpen(false);
isNarrow.onchange = () => setMenuOpen(false);
addEventListener("keydown", (event) => {
  const isTaken =
    event.defaultPrevented ||
    document.querySelector("dialog[open]") ||
    (event.target === search && search.value);
  if (event.key === "Escape" && !isTaken) setMenuOpen(false);
});
