// Exporting all chats to a file, and importing such a file. An import only ever adds.

import { readText } from "./attachments.js";
import { find, make, notify } from "./dom.js";
import { records, save } from "./store.js";

/** @import { Chat, Message } from "./store.js" */

const FORMAT = "shohin chats 1";
const filePicker = find("import-file", HTMLInputElement);

function exportChats() {
  const contents = {
    format: FORMAT,
    chats: [...records.chats.values()],
    messages: [...records.messages.values()],
  };
  const href = URL.createObjectURL(
    new Blob([JSON.stringify(contents, null, 1)], { type: "application/json" }),
  );
  make("a", { href, download: `shohin-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {unknown[]} values */
function areStrings(...values) {
  return values.every((value) => typeof value === "string");
}

/** @param {Chat} chat */
function isChat({ id, title, updated }) {
  return areStrings(id, title) && Number.isFinite(updated);
}

/** @param {Message} message */
function isMessage({ id, chat, parent, role, content, reasoning, attachments }) {
  return (
    areStrings(id, chat, parent ?? "") &&
    parent !== undefined &&
    ["user", "assistant"].includes(role) &&
    [content, reasoning].every((pieces) =>
      pieces.every((piece) => Array.isArray(piece) && areStrings(piece[0])),
    ) &&
    attachments.every(
      ({ name, text, image }) =>
        areStrings(name, image ?? text) && (image ?? "data:image/").startsWith("data:image/"),
    )
  );
}

/**
 * Whether following parents from each message ends at a first one of the same chat, rather than in a gap or a circle.
 * @param {Message[]} messages
 */
function formTrees(messages) {
  const children = Map.groupBy(messages, ({ parent }) => parent);
  const reached = new Set(children.get(null));
  for (const { id, chat } of reached) {
    for (const child of children.get(id) ?? []) if (child.chat === chat) reached.add(child);
  }
  return reached.size === messages.length && new Set(messages.map(({ id }) => id)).size === messages.length;
}

/**
 * @param {File} file
 * @returns {Promise<{chats: Chat[], messages: Message[]} | undefined>} Nothing if it is not a sound export.
 */
async function readExport(file) {
  try {
    const { format, chats, messages } = JSON.parse(await readText(file));
    return format === FORMAT && chats.every(isChat) && messages.every(isMessage) && formTrees(messages)
      ? { chats, messages }
      : undefined;
  } catch {
    return undefined;
  }
}

/** @param {File} file */
async function importChats(file) {
  const contents = await readExport(file);
  if (!contents)
    return notify(`${file.name} is not a file of chats that this page exported, or it is damaged.`);
  const chats = contents.chats.filter(({ id }) => !records.chats.has(id));
  const messages = contents.messages.filter(({ id }) => !records.messages.has(id));
  if (await save({ chats, messages }))
    notify(`Imported ${chats.length} new chats, and ${messages.length} new messages.`);
}

find("export", HTMLElement).onclick = exportChats;
find("import", HTMLElement).onclick = () => filePicker.click();
filePicker.onchange = async () => {
  for (const file of filePicker.files ?? []) await importChats(file);
  filePicker.value = "";
};
