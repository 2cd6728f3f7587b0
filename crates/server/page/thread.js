// The messages of the open chat, and how the view follows a growing answer.

import { find, setChildren } from "./dom.js";
import { versionsIn } from "./tree.js";
import { Answer, Question } from "./turn.js";

/** @import { Message } from "./store.js" */

const scroller = find("scroller", HTMLElement);
const turns = find("turns", HTMLElement);

/** @type {Map<string, Question | Answer>} By the id of their message. */
let views = new Map();
let followsEnd = true;
let lastTop = 0;
let isPressed = false;

/** @param {Message[]} branch */
export function showThread(branch) {
  const versions = versionsIn(branch[0]?.chat ?? "");
  const viewOf = (/** @type {Message} */ message) => {
    const view =
      views.get(message.id) ?? (message.role === "user" ? new Question(message) : new Answer(message));
    view.update(message, versions.get(message.parent) ?? []);
    return view;
  };
  views = new Map(branch.map((message) => [message.id, viewOf(message)]));
  setChildren(
    turns,
    [...views.values()].map(({ element }) => element),
  );
  find("welcome", HTMLElement).hidden = branch.length > 0;
}

export function scrollToEnd() {
  followsEnd = true;
  follow();
}

/** The view holds still under a pointer that is pressing or aiming at something, or that would move away. */
function follow() {
  const isAiming =
    isPressed || (matchMedia("(hover: hover)").matches && turns.querySelector(".code-bar button:hover"));
  if (followsEnd && !isAiming) scroller.scrollTo(0, scroller.scrollHeight);
}

scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
turns.onpointerdown = () => {
  isPressed = true;
};
for (const name of ["pointerup", "pointercancel"]) {
  addEventListener(name, () => {
    isPressed = false;
  });
}
new ResizeObserver(follow).observe(turns);
