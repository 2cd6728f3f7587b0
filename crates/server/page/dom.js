// Making and finding elements.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function find(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * @param {string} label
 * @param {(event: MouseEvent) => void} onclick
 */
export function button(label, onclick, className = "") {
  return make("button", { type: "button", onclick, className }, label);
}

/**
 * A button that shows a symbol, and has `ariaLabel` for its name.
 * @param {string} symbol
 * @param {string} ariaLabel
 * @param {() => void} onclick
 */
export function iconButton(symbol, ariaLabel, onclick, className = "") {
  return Object.assign(button(symbol, onclick, className), { ariaLabel, title: ariaLabel });
}

/**
 * Makes `elements` the children of `parent`, and leaves in place those that are there already. Moving an element would
 * lose its focus, and any click that is half done.
 * @param {Element} parent
 * @param {Element[]} elements
 */
export function setChildren(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = element.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/**
 * Writing even the same text would end the user's selection of it.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Where the focus goes when what had it is gone. On a phone, the message box would bring up the keyboard. */
export function focusDefault() {
  find(matchMedia("(pointer: coarse)").matches ? "scroller" : "prompt", HTMLElement).focus();
}

/** @param {() => void} change It may remove or hide the element that has the focus. */
export function keepingFocus(change) {
  const focused = document.activeElement;
  change();
  const isLost = document.activeElement === document.body || !document.activeElement?.checkVisibility();
  if (focused !== document.body && isLost) focusDefault();
}

/** @param {() => string} text */
export function copyButton(text) {
  const element = button("Copy", async () => {
    await copy(text());
    element.textContent = "Copied";
    setTimeout(() => element.replaceChildren("Copy"), 1500);
  });
  return element;
}

/**
 * A phone that reaches the server over plain HTTP has no `navigator.clipboard`.
 * @param {string} text
 */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const holder = document.body.appendChild(make("textarea", { value: text }));
  holder.select();
  document.execCommand("copy");
  holder.remove();
  if (focused instanceof HTMLElement) focused.focus();
}

/** @param {string} text Empty to take the notice away. */
export function notify(text) {
  Object.assign(find("notice", HTMLElement), { textContent: text, hidden: !text });
}

/**
 * Enter sends a message, except on a phone, whose keyboard has no Shift to break a line with.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  const isPhone = matchMedia("(pointer: coarse)").matches;
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !isPhone;
}
