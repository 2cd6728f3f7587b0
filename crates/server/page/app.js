// The chat page. Every change to what is stored, or to an answer under way, has it drawn again from there.

import { saveRescuedAnswers } from "./answers.js";
import { NEW_CHAT, openDraft, showComposer, watchComposer } from "./composer.js";
import { connect } from "./connection.js";
import { find, focusDefault, keepingFocus } from "./dom.js";
import { migrateChats } from "./migrate.js";
import { showModels } from "./models.js";
import { applyTheme } from "./settings.js";
import { setMenuOpen, showChats } from "./sidebar.js";
import { onChange, openStore, records } from "./store.js";
import { scrollToEnd, showThread } from "./thread.js";
import "./transfer.js";
import { branchOf } from "./tree.js";

/** An answer in a tab that has crashed ends with no event, so the page looks again this often. */
const REDRAW_MS = 3000;

let openId = NEW_CHAT;

function draw() {
  keepingFocus(() => {
    const branch = branchOf(openId);
    applyTheme();
    showModels();
    showChats(openId, openChat);
    showThread(branch);
    showComposer(branch);
  });
}

/** @param {string} id */
function openChat(id) {
  openId = records.chats.has(id) ? id : NEW_CHAT;
  history.replaceState(null, "", openId === NEW_CHAT ? location.pathname : `#${openId}`);
  openDraft(openId);
  setMenuOpen(false);
  draw();
  scrollToEnd();
}

async function start() {
  await openStore();
  await migrateChats();
  await saveRescuedAnswers();
  onChange(draw);
  setInterval(draw, REDRAW_MS);
  openChat(location.hash.slice(1));
  if (document.activeElement === document.body) focusDefault();
  await connect();
}

applyTheme();
watchComposer(start(), openChat);
find("new-chat", HTMLElement).onclick = () => {
  openChat(NEW_CHAT);
  focusDefault();
};
addEventListener("hashchange", () => openChat(location.hash.slice(1)));
// A page that the browser kept aside has missed what other tabs did meanwhile.
addEventListener("pageshow", (event) => event.persisted && location.reload());
addEventListener("focus", connect);
