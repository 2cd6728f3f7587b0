// Moves the chats that version 0.1.0 kept in localStorage, each as a list of turns, into the store.

import { localKeys, readLocal, records, save, writeLocal } from "./store.js";
import { chatOfTurns } from "./tree.js";

/**
 * @import { Pieces, Status } from "./store.js"
 * @typedef {{role: "user" | "assistant", content: Pieces, reasoning: Pieces, timings?: Record<string, number>, ending?: string}} Turn
 */

/** @type {Record<string, Status>} */
const STATUS_OF_ENDING = { "": "done", "Stopped.": "stopped", "Cut off at the limit on tokens.": "cut" };

/** @param {Turn} turn */
function upgrade({ ending = "", ...turn }) {
  const isEmpty = turn.role === "assistant" && turn.content.length + turn.reasoning.length === 0;
  const status = isEmpty && !ending ? "interrupted" : (STATUS_OF_ENDING[ending] ?? "failed");
  return { ...turn, status, error: ending || undefined };
}

/** An old chat is removed only once its new form is on the disk. */
export async function migrateChats() {
  for (const key of localKeys("shohin.chat.")) {
    const old = readLocal(key);
    if (!old?.turns?.length) continue;
    // A tab with the old page may have written it again, and the moved chat may have grown since.
    const id = records.chats.has(old.id) ? `${old.id}-${old.updated}` : old.id;
    if (await save(chatOfTurns(id, old.updated, old.turns.map(upgrade)))) writeLocal(key, null);
  }
}
