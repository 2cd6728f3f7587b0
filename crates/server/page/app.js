// The chat page: the list of chats, the open one, and the answer that is under way.

import { button, find, make, notify } from "./dom.js";
import { describe, Refusal, streamChat } from "./server.js";
import {
  applyTheme,
  openSettings,
  requestSettings,
  showDefaults,
  switchTheme,
  watchSettings,
} from "./settings.js";
import { deleteChat, loadChats, loadSettings, newChat, saveChat, textOf } from "./store.js";
import { Answer, userTurn } from "./turn.js";

/** @import { Chat, Pieces, Turn } from "./store.js" */

const prompt = find("prompt", HTMLTextAreaElement);
const composer = find("composer", HTMLFormElement);
const scroller = find("scroller", HTMLElement);
const turns = find("turns", HTMLElement);
const stop = find("stop", HTMLButtonElement);

let chat = loadChats().find(({ id }) => `#${id}` === location.hash) ?? newChat();
/** @type {{cancel: AbortController, ended: Promise<void>} | undefined} */
let running;
let followsEnd = true;

async function stopAnswer() {
  running?.cancel.abort();
  await running?.ended;
}

function showChats() {
  const entry = (/** @type {Chat} */ other) => {
    const title = textOf(other.turns[0].content).slice(0, 80);
    const remove = Object.assign(
      button("×", () => forget(other), "delete"),
      { ariaLabel: `Delete “${title}”` },
    );
    return make(
      "li",
      { ariaCurrent: String(other.id === chat.id) },
      button(title, () => openChat(other.id), "title"),
      remove,
    );
  };
  find("chats", HTMLElement).replaceChildren(...loadChats().map(entry));
}

/** @returns {Answer | undefined} The last answer. */
function showChat() {
  const answers = chat.turns.map((turn, index) =>
    turn.role === "assistant" ? new Answer(turn, () => goOn(index)) : undefined,
  );
  turns.replaceChildren(
    ...chat.turns.map(
      (turn, index) => answers[index]?.element ?? userTurn(turn, (text) => goOn(index, text)),
    ),
  );
  find("welcome", HTMLElement).hidden = chat.turns.length > 0;
  history.replaceState(null, "", chat.turns.length > 0 ? `#${chat.id}` : location.pathname);
  followsEnd = true;
  showChats();
  return answers.at(-1);
}

/** @param {string} [id] With none, a new chat. */
async function openChat(id) {
  await stopAnswer();
  chat = loadChats().find((other) => other.id === id) ?? newChat();
  document.body.classList.remove("menu-open");
  showChat();
}

/** @param {Chat} other */
async function forget(other) {
  if (!confirm("Delete this chat?")) return;
  if (other.id === chat.id) await openChat();
  deleteChat(other);
  showChats();
}

/**
 * Keeps so many turns, adds any `text` as the user's, and has the model answer.
 * @param {number} kept
 * @param {string} [text]
 */
async function goOn(kept, text) {
  await stopAnswer();
  chat.turns.length = kept;
  if (text) chat.turns.push({ role: "user", content: [[text, false]], reasoning: [] });
  const cancel = new AbortController();
  running = { cancel, ended: answer(cancel.signal) };
}

/** @param {Turn} turn */
function asMessage({ role, content, reasoning }) {
  return { role, content: textOf(content), reasoning_content: textOf(reasoning) || undefined };
}

/**
 * @param {Pieces} pieces
 * @param {string | undefined} text
 * @param {boolean} drafted
 */
function extend(pieces, text, drafted) {
  const last = pieces.at(-1);
  if (text && last?.[1] === drafted) last[0] += text;
  else if (text) pieces.push([text, drafted]);
}

/** @param {AbortSignal} signal */
async function answer(signal) {
  const { system } = loadSettings();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...chat.turns.map(asMessage)];
  /** @type {Turn} */
  const turn = { role: "assistant", content: [], reasoning: [] };
  chat.turns.push(turn);
  saveChat(chat);
  const view = showChat();
  setBusy(true);
  try {
    for await (const chunk of streamChat({ messages, ...requestSettings() }, signal)) {
      const [{ delta, finish_reason }] = chunk.choices;
      extend(turn.reasoning, delta.reasoning_content, Boolean(chunk.drafted));
      extend(turn.content, delta.content, Boolean(chunk.drafted));
      turn.timings = chunk.timings ?? turn.timings;
      if (finish_reason === "length") turn.ending = "Cut off at the limit on tokens.";
      if (chunk.prompt_progress) view?.showProgress(chunk.prompt_progress);
      view?.update();
    }
  } catch (error) {
    turn.ending = signal.aborted ? "Stopped." : explain(error);
  }
  view?.update();
  saveChat(chat);
  setBusy(false);
}

/** @param {boolean} isBusy */
function setBusy(isBusy) {
  stop.hidden = !isBusy;
  find("send", HTMLElement).hidden = isBusy;
}

/** @param {unknown} error */
function explain(error) {
  if (error instanceof Refusal && error.status === 401)
    return "This server needs an API key. Give it in Settings.";
  return error instanceof TypeError
    ? "The server cannot be reached."
    : String(/** @type {Error} */ (error).message);
}

async function connect() {
  try {
    const server = await describe();
    find("model", HTMLElement).textContent = server.model_alias;
    showDefaults(server.default_generation_settings.params);
    notify("");
  } catch (error) {
    notify(explain(error));
    if (!(error instanceof Refusal && error.status === 401)) setTimeout(connect, 1000);
  }
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

composer.onsubmit = (event) => {
  event.preventDefault();
  if (!prompt.value.trim() || !stop.hidden) return;
  goOn(chat.turns.length, prompt.value);
  prompt.value = "";
  fitPrompt();
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  // A phone's keyboard has no Shift to break a line with.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches)
    return;
  event.preventDefault();
  composer.requestSubmit();
};
stop.onclick = stopAnswer;
find("new-chat", HTMLElement).onclick = () => openChat().then(() => prompt.focus());
find("open-settings", HTMLElement).onclick = openSettings;
find("theme", HTMLElement).onclick = switchTheme;
for (const id of ["menu", "shade"])
  find(id, HTMLElement).onclick = () => document.body.classList.toggle("menu-open");

// The view stays at the end of a growing answer, until the reader scrolls up.
let lastTop = 0;
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight)).observe(turns);
addEventListener("storage", showChats);
addEventListener("pagehide", () => stop.hidden || saveChat(chat));

applyTheme();
watchSettings(connect);
showChat();
connect();
prompt.focus();
