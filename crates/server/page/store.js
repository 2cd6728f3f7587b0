// What the browser keeps. Each chat has a key of its own, so that two tabs do not undo each other.

import { notify } from "./dom.js";

/**
 * @typedef {[text: string, drafted: boolean][]} Pieces
 * @typedef {object} Turn
 * @property {"user" | "assistant"} role
 * @property {Pieces} content
 * @property {Pieces} reasoning
 * @property {Record<string, number>} [timings]
 * @property {string} [ending] Why it is not a whole answer.
 * @typedef {{id: string, updated: number, turns: Turn[]}} Chat
 */

const CHAT = "shohin.chat.";

/** @param {Pieces} pieces */
export function textOf(pieces) {
  return pieces.map(([text]) => text).join("");
}

/** @param {string} key */
function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {string} key
 * @param {unknown} value
 */
function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    notify("The browser's storage is full, so this was not saved. Delete some chats.");
  }
}

/** @returns {Chat[]} The latest first. */
export function loadChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
  return keys
    .map(read)
    .filter(Boolean)
    .sort((a, b) => b.updated - a.updated);
}

/** @returns {Chat} */
export function newChat() {
  return { id: Math.random().toString(36).slice(2), updated: 0, turns: [] };
}

/** @param {Chat} chat */
export function saveChat(chat) {
  chat.updated = Date.now();
  write(CHAT + chat.id, chat);
}

/** @param {Chat} chat */
export function deleteChat(chat) {
  localStorage.removeItem(CHAT + chat.id);
}

/** @returns {Record<string, string>} */
export function loadSettings() {
  return read("shohin.settings") ?? {};
}

/** @param {Record<string, string>} changes */
export function saveSettings(changes) {
  write("shohin.settings", { ...loadSettings(), ...changes });
}
