// What the browser keeps. Chats are in IndexedDB, and in memory too, so that reading them takes no waiting.
//
// Each message is a record of its own that names its parent. So a chat is a tree, adding to it overwrites nothing, and
// two tabs cannot undo each other. Tabs tell each other of every change.

import { notify } from "./dom.js";

/**
 * @typedef {[text: string, drafted: boolean][]} Pieces
 * @typedef {{name: string, image?: string, text?: string}} Attachment An image is a data URL.
 * @typedef {"writing" | "done" | "stopped" | "cut" | "interrupted" | "failed"} Status
 *
 * @typedef {object} Message
 * @property {string} id
 * @property {string} chat
 * @property {string | null} parent
 * @property {number} created
 * @property {"user" | "assistant"} role
 * @property {Pieces} content
 * @property {Pieces} reasoning
 * @property {Attachment[]} attachments
 * @property {Status} status
 * @property {number} [seen] While it is being written, when its tab last heard from the server.
 * @property {string} [error] Why it failed, or was cut.
 * @property {Record<string, number>} [timings]
 *
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string | null} shown A message on the branch that was last looked at.
 *
 * @typedef {{id: string, attachments: Attachment[]}} DraftFiles Those of the chat `id` that are not sent yet.
 * @typedef {{chats: Chat, messages: Message, drafts: DraftFiles}} Records
 * @typedef {{[Table in keyof Records]?: Records[Table][]}} Additions
 * @typedef {{[Table in keyof Records]?: string[]}} Removals
 */

const TABLES = /** @type {const} */ (["chats", "messages", "drafts"]);

/** @type {{[Table in keyof Records]: Map<string, Records[Table]>}} */
export const records = { chats: new Map(), messages: new Map(), drafts: new Map() };
const otherTabs = new BroadcastChannel("shohin");
/** @type {(() => void)[]} */
const listeners = [];
/** @type {IDBDatabase | undefined} */
let database;

/** `crypto.randomUUID` is missing on a page that came over plain HTTP. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** @param {Pieces} pieces */
export function textOf(pieces) {
  return pieces.map(([text]) => text).join("");
}

/** @param {() => void} listener It is called after every change, in any tab. */
export function onChange(listener) {
  listeners.push(listener);
}

/** Has the page drawn again. */
export function changed() {
  for (const listener of listeners) listener();
}

/**
 * @template Result
 * @param {IDBRequest<Result>} request
 * @returns {Promise<Result>}
 */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

export async function openStore() {
  try {
    const opening = indexedDB.open("shohin", 1);
    opening.onupgradeneeded = () => {
      for (const table of TABLES) opening.result.createObjectStore(table, { keyPath: "id" });
    };
    database = await resultOf(opening);
    const reading = database.transaction(TABLES);
    const [chats, messages, drafts] = await Promise.all(
      TABLES.map((table) => resultOf(reading.objectStore(table).getAll())),
    );
    apply({ chats, messages, drafts }, {});
  } catch {
    notify("This browser does not let the page store anything, so chats last only until it is closed.");
  }
  otherTabs.onmessage = ({ data }) => apply(data.additions, data.removals);
}

/**
 * @param {Additions} additions
 * @param {Removals} removals
 */
function apply(additions, removals) {
  for (const table of TABLES) {
    const rows = /** @type {Map<string, {id: string}>} */ (records[table]);
    for (const record of additions[table] ?? []) rows.set(record.id, record);
    for (const id of removals[table] ?? []) rows.delete(id);
  }
  changed();
}

/**
 * Adds or replaces some records and removes others, all or none.
 * @param {Additions} additions
 * @param {Removals} [removals]
 * @returns {Promise<boolean>} Whether the change has reached the disk.
 */
export async function save(additions, removals = {}) {
  apply(additions, removals);
  otherTabs.postMessage({ additions, removals });
  if (!database) return false;
  const writing = database.transaction(TABLES, "readwrite");
  for (const table of TABLES) {
    for (const record of additions[table] ?? []) writing.objectStore(table).put(record);
    for (const id of removals[table] ?? []) writing.objectStore(table).delete(id);
  }
  // Without this, a page that is reloaded at once could take the change with it.
  writing.commit();
  const isSaved = await new Promise((resolve) => {
    writing.oncomplete = () => resolve(true);
    writing.onabort = () => resolve(false);
  });
  if (!isSaved) notifyOfFullStorage();
  return isSaved;
}

function notifyOfFullStorage() {
  notify("The browser's storage is full, so this was not saved. Export your chats, and delete some.");
}

/**
 * Reads one of the small things that are in localStorage, where a write is done at once, even as the page closes.
 * @param {string} key
 */
export function readLocal(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {string} key
 * @param {unknown} value An empty one removes the key.
 */
export function writeLocal(key, value) {
  try {
    if (value) localStorage.setItem(key, JSON.stringify(value));
    else localStorage.removeItem(key);
  } catch {
    notifyOfFullStorage();
  }
}

/** @param {string} prefix */
export function localKeys(prefix) {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(prefix));
  } catch {
    return [];
  }
}

/** @returns {Record<string, string>} */
export function loadSettings() {
  return readLocal("shohin.settings") ?? {};
}

/** @param {Record<string, string>} changes */
export function saveSettings(changes) {
  writeLocal("shohin.settings", { ...loadSettings(), ...changes });
}
