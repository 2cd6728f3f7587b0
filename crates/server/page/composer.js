// The box in which a message is written. What is in it is kept with its chat, also across a reload.

import { runs, send, stopAnswersIn } from "./answers.js";
import { attachmentEntry, readAttachment } from "./attachments.js";
import { currentModel } from "./connection.js";
import { find, focusDefault, isSendKey, notify, setText } from "./dom.js";
import { areSettingsUsable } from "./settings.js";
import { newId, readLocal, records, save, writeLocal } from "./store.js";
import { branchOf, newMessage } from "./tree.js";

/** @import { Attachment, Message } from "./store.js" */

/** The id under which a chat that has no message yet keeps its draft. */
export const NEW_CHAT = "new";
const DOUBLE_TAP_MS = 500;

const form = find("composer", HTMLFormElement);
const prompt = find("prompt", HTMLTextAreaElement);
const stop = find("stop", HTMLButtonElement);
const filePicker = find("attach-files", HTMLInputElement);

let chat = location.hash.slice(1) || NEW_CHAT;
let sentAt = 0;
/** @type {Attachment[] | undefined} */
let shownAttachments;
/** @type {Promise<unknown>} Files that are still being read. */
let reading = Promise.resolve();

/** @param {string} id */
function draftKey(id) {
  return `shohin.draft.${id}`;
}

/** @param {string} id */
export function forgetDraft(id) {
  writeLocal(draftKey(id), null);
  save({}, { drafts: [id] });
}

/** @param {string} id */
export function openDraft(id) {
  chat = id;
  prompt.value = readLocal(draftKey(id)) ?? "";
  fitPrompt();
}

/** @param {Message[]} branch The messages that are shown. */
export function showComposer(branch) {
  stop.hidden = !branch.some(({ id }) => runs.has(id));
  find("send", HTMLElement).hidden = !stop.hidden;
  const attachments = records.drafts.get(chat)?.attachments;
  if (attachments !== shownAttachments) {
    shownAttachments = attachments;
    const entry = (/** @type {Attachment} */ attachment) =>
      attachmentEntry(attachment, () =>
        setAttachments(
          chat,
          attachmentsOf(chat).filter((other) => other !== attachment),
        ),
      );
    find("attachments", HTMLElement).replaceChildren(...attachmentsOf(chat).map(entry));
  }
  showGauge(branch.findLast((message) => message.timings)?.timings);
}

/** @param {Record<string, number>} [timings] Those of the last answer. */
function showGauge({ cache_n = 0, prompt_n = 0, predicted_n = 0 } = {}) {
  const [used, room] = [cache_n + prompt_n + predicted_n, currentModel()?.meta?.n_ctx ?? 0];
  find("gauge", HTMLElement).classList.toggle("unknown", used === 0 || room === 0);
  find("context", HTMLMeterElement).value = room && used / room;
  setText(
    find("context-text", HTMLElement),
    `${used.toLocaleString("en")} of ${room.toLocaleString("en")} tokens`,
  );
}

/** @param {string} id */
function attachmentsOf(id) {
  return records.drafts.get(id)?.attachments ?? [];
}

/**
 * @param {string} id
 * @param {Attachment[]} attachments
 */
function setAttachments(id, attachments) {
  save({ drafts: [{ id, attachments }] });
}

/** @param {Iterable<File>} files */
function attach(files) {
  const id = chat;
  const add = async (/** @type {File} */ file) => {
    const attachment = await readAttachment(file);
    if (attachment.image && currentModel()?.capabilities.includes("vision") === false) {
      throw new Error(
        `${currentModel()?.id} reads only text. Choose a model that reads pictures, and attach ${file.name} again.`,
      );
    }
    setAttachments(id, [...attachmentsOf(id), attachment]);
  };
  notify("");
  for (const file of files) reading = reading.then(() => add(file)).catch((error) => notify(error.message));
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/**
 * @param {Promise<void>} started A message that is sent before the page has started waits for that.
 * @param {(id: string) => void} openChat It is called when a message has been sent, which may have made a new chat.
 */
export function watchComposer(started, openChat) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    await Promise.all([started, reading]);
    const [draft, text, attachments] = [chat, prompt.value, attachmentsOf(chat)];
    if ((!text.trim() && attachments.length === 0) || !stop.hidden || !areSettingsUsable()) return;
    const id = records.chats.has(chat) ? chat : newId();
    const parent = branchOf(id).at(-1)?.id ?? null;
    send(newMessage({ chat: id, parent, role: "user", content: [[text, false]], attachments }));
    sentAt = performance.now();
    forgetDraft(draft);
    openChat(id);
    focusDefault();
  };
}

// The box takes text before the scripts have loaded.
if (prompt.value) writeLocal(draftKey(chat), prompt.value);
prompt.oninput = () => {
  writeLocal(draftKey(chat), prompt.value);
  fitPrompt();
};
prompt.onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  form.requestSubmit();
};
prompt.onpaste = (event) => {
  // A word processor copies a picture of the text along with the text.
  if (!event.clipboardData?.files.length || event.clipboardData.types.includes("text/rtf")) return;
  if (event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text/plain")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};
// Stop takes the place of Send, and so gets the second half of a double click or tap.
stop.onclick = (event) => {
  const isSecondTap =
    /** @type {PointerEvent} */ (event).pointerType === "touch" && performance.now() - sentAt < DOUBLE_TAP_MS;
  if (event.detail <= 1 && !isSecondTap) stopAnswersIn(chat);
};
find("attach", HTMLElement).onclick = () => filePicker.click();
filePicker.onchange = () => {
  attach([...(filePicker.files ?? [])]);
  filePicker.value = "";
};
addEventListener(
  "dragover",
  (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault(),
);
addEventListener("drop", (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
