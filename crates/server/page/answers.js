// The answers that this tab is writing. Each goes on whichever chat is open, and is saved as it grows.

import { complain, connect, currentModel } from "./connection.js";
import { notify } from "./dom.js";
import { explain, isKeyRefusal, streamChat } from "./server.js";
import { requestSettings } from "./settings.js";
import { changed, localKeys, readLocal, records, save, textOf, writeLocal } from "./store.js";
import { historyOf, newMessage, titleFor } from "./tree.js";

/**
 * @import { Attachment, Message, Pieces } from "./store.js"
 * @typedef {{cancel: AbortController, progress?: {processed: number, total: number}}} Run
 */

const SAVE_INTERVAL_MS = 250;
/** The server speaks every few seconds. An answer whose tab has heard nothing for this long has lost that tab. */
const SILENCE_MS = 15_000;
/** A closing page has no time for IndexedDB, so it leaves its answers under these keys for the next page to save. */
const RESCUED = "shohin.rescued.";

/** @type {Map<string, Run>} By the id of the answer. */
export const runs = new Map();

/** @param {Message} message */
export function statusOf({ id, status, seen = 0 }) {
  return status === "writing" && !runs.has(id) && Date.now() - seen > SILENCE_MS ? "interrupted" : status;
}

/** @param {Message} message */
export function isEmpty({ content, reasoning }) {
  return content.length + reasoning.length === 0;
}

/** @param {string} chat */
export function stopAnswersIn(chat) {
  for (const [id, run] of runs) if (records.messages.get(id)?.chat === chat) run.cancel.abort();
}

/**
 * Adds the user's message, and has it answered. If that fails, the message stays, and can be retried or edited.
 * @param {Message} question
 */
export function send(question) {
  write(addAnswer(question, [question]));
}

/**
 * Answers `question` once more, or for an edit answers a new version of it. If the server gives no text, the chat is
 * put back as it was.
 * @param {Message} question
 * @returns {Promise<boolean>} Whether the new branch stays.
 */
export async function branch(question) {
  const before = records.chats.get(question.chat);
  const added = records.messages.has(question.id) ? [] : [question];
  stopAnswersIn(question.chat);
  const answer = addAnswer(question, added);
  await write(answer);
  if (answer.status !== "failed" || !isEmpty(answer)) return true;
  const chats = before && records.chats.has(before.id) ? [before] : [];
  save({ chats }, { messages: [...added, answer].map(({ id }) => id) });
  notify(answer.error ?? "");
  return false;
}

/**
 * Has the model go on with an answer that ended early, or try one again that never began.
 * @param {Message} answer
 */
export function resume(answer) {
  if (!runs.has(answer.id)) write(answer);
}

/**
 * @param {Message} question
 * @param {Message[]} added Messages to save with the answer.
 */
function addAnswer(question, added) {
  const { chat: id } = question;
  const answer = newMessage({
    chat: id,
    parent: question.id,
    role: "assistant",
    status: "writing",
    seen: Date.now(),
  });
  const chat = {
    title: titleFor(question),
    ...records.chats.get(id),
    id,
    updated: Date.now(),
    shown: answer.id,
  };
  save({ chats: [chat], messages: [...added, answer] });
  return answer;
}

/** @param {Message} answer */
async function write(answer) {
  /** @type {Run} */
  const run = { cancel: new AbortController() };
  let savedAt = 0;
  const saveNow = () => {
    savedAt = Date.now();
    // Its chat may have been deleted, in this tab or another.
    if (records.messages.has(answer.id)) save({ messages: [Object.assign(answer, { seen: savedAt })] });
    else run.cancel.abort();
  };
  runs.set(answer.id, run);
  notify("");
  Object.assign(answer, { status: "writing", error: undefined });
  saveNow();
  // No chunk comes while a model loads, and other tabs must not take the answer for lost.
  const heartbeat = setInterval(saveNow, 4 * SAVE_INTERVAL_MS);
  try {
    const model = currentModel();
    let ending;
    for await (const chunk of streamChat(requestFor(answer), run.cancel.signal)) {
      const { delta = {}, finish_reason } = chunk.choices?.[0] ?? {};
      extend(answer.reasoning, delta.reasoning_content, Boolean(chunk.drafted));
      extend(answer.content, delta.content, Boolean(chunk.drafted));
      answer.timings = chunk.timings ?? answer.timings;
      run.progress = chunk.timings ? undefined : (chunk.prompt_progress ?? run.progress);
      ending = finish_reason ?? ending;
      if (Date.now() - savedAt > SAVE_INTERVAL_MS) saveNow();
      else changed();
    }
    answer.status = ending === "length" ? "cut" : "done";
    // The model's true context is known only once it is loaded.
    if (model?.status.value !== "loaded") connect();
  } catch (error) {
    endEarly(answer, run, error);
  }
  clearInterval(heartbeat);
  runs.delete(answer.id);
  saveNow();
}

/**
 * @param {Message} answer
 * @param {Run} run
 * @param {unknown} error
 */
function endEarly(answer, { cancel: { signal } }, error) {
  const isDisconnected = error instanceof TypeError;
  if (signal.aborted) answer.status = signal.reason === "interrupted" ? "interrupted" : "stopped";
  else if (isDisconnected && !isEmpty(answer)) answer.status = "interrupted";
  else Object.assign(answer, { status: "failed", error: explain(error) });
  if (!signal.aborted && (isDisconnected || isKeyRefusal(error))) complain(error);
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

/**
 * An answer that has begun is sent as the last message, which the server continues.
 * @param {Message} answer
 */
function requestFor(answer) {
  const { system, ...settings } = requestSettings();
  const history = historyOf(answer.id);
  const hasFailed = (/** @type {Message | undefined} */ message) =>
    message?.status === "failed" && isEmpty(message);
  const isSent = (/** @type {Message} */ message, /** @type {number} */ index) =>
    message.role === "user" ? !hasFailed(history[index + 1]) : !isEmpty(message);
  const messages = history.filter(isSent).map((message) => ({
    role: message.role,
    content: contentOf(message),
    reasoning_content: textOf(message.reasoning) || undefined,
  }));
  return {
    model: currentModel()?.id,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...settings,
  };
}

/** @param {Message} message */
function contentOf({ content, attachments }) {
  const files = attachments.filter((attachment) => !attachment.image).map(quoted);
  const text = [...files, textOf(content)].join("\n\n");
  const images = attachments.flatMap(({ image: url }) =>
    url ? [{ type: "image_url", image_url: { url } }] : [],
  );
  return images.length > 0 ? [...images, { type: "text", text }] : text;
}

/** @param {Attachment} file */
function quoted({ name, text = "" }) {
  const longestRun = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longestRun + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

/** Saves the answers that a page left as it closed. */
export async function saveRescuedAnswers() {
  for (const key of localKeys(RESCUED)) {
    const answer = readLocal(key);
    if (!records.messages.has(answer?.id) || (await save({ messages: [answer] }))) writeLocal(key, null);
  }
}

addEventListener("pagehide", () => {
  for (const [id, run] of runs) {
    writeLocal(RESCUED + id, { ...records.messages.get(id), status: "interrupted", error: undefined });
    run.cancel.abort("interrupted");
  }
});
addEventListener(
  "storage",
  ({ key, newValue }) => key?.startsWith(RESCUED) && newValue && saveRescuedAnswers(),
);
