// A chat as a tree of messages. Editing or regenerating a message adds a sibling, and one branch is shown at a time.

import { newId, records, save, textOf } from "./store.js";

/** @import { Chat, Message } from "./store.js" */

const TITLE_LENGTH = 80;

/**
 * @param {string} chat
 * @returns {Message[]} The oldest first.
 */
export function messagesOf(chat) {
  return [...records.messages.values()]
    .filter((message) => message.chat === chat)
    .sort((a, b) => a.created - b.created);
}

/**
 * The versions of each message, under the id of their parent.
 * @param {string} chat
 */
export function versionsIn(chat) {
  return Map.groupBy(messagesOf(chat), (message) => message.parent);
}

/**
 * A message and all before it, the first first.
 * @param {string | null} id
 */
export function historyOf(id) {
  const messages = new Set();
  for (
    let next = records.messages.get(id ?? "");
    next && !messages.has(next);
    next = records.messages.get(next.parent ?? "")
  ) {
    messages.add(next);
  }
  return /** @type {Message[]} */ ([...messages].reverse());
}

/**
 * The branch that is shown: up to the chat's `shown` message, and from there on the newest version of each.
 * @param {string} chat
 */
export function branchOf(chat) {
  const versions = versionsIn(chat);
  const branch = historyOf(records.chats.get(chat)?.shown ?? null);
  for (
    let next = versions.get(branch.at(-1)?.id ?? null);
    next;
    next = versions.get(branch[branch.length - 1].id)
  ) {
    branch.push(next[next.length - 1]);
  }
  return branch;
}

/**
 * @param {string} id
 * @param {Partial<Chat>} changes
 */
export function changeChat(id, changes) {
  const chat = records.chats.get(id);
  if (chat) save({ chats: [{ ...chat, ...changes }] });
}

/**
 * @param {Pick<Message, "chat" | "parent" | "role"> & Partial<Message>} fields
 * @returns {Message}
 */
export function newMessage(fields) {
  return {
    id: newId(),
    created: Date.now(),
    content: [],
    reasoning: [],
    attachments: [],
    status: "done",
    ...fields,
  };
}

/** @param {Message} first */
export function titleFor(first) {
  return (textOf(first.content).trim() || first.attachments[0]?.name || "Chat").slice(0, TITLE_LENGTH);
}

/**
 * Makes one branch of a list of turns. Their ids follow from the chat's, so doing it twice adds nothing.
 * @param {string} id
 * @param {number} updated
 * @param {(Pick<Message, "role"> & Partial<Message>)[]} turns
 * @returns {{chats: Chat[], messages: Message[]}}
 */
export function chatOfTurns(id, updated, turns) {
  const messages = turns.map((turn, index) =>
    newMessage({
      ...turn,
      id: `${id}-${index}`,
      chat: id,
      parent: index > 0 ? `${id}-${index - 1}` : null,
      created: updated,
    }),
  );
  return { chats: [{ id, title: titleFor(messages[0]), updated, shown: null }], messages };
}
