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
 * @param {() => void} onclick
 */
export function button(label, onclick, className = "") {
  return make("button", { type: "button", onclick, className }, label);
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
  const holder = document.body.appendChild(make("textarea", { value: text }));
  holder.select();
  document.execCommand("copy");
  holder.remove();
}

/** @param {string} text Empty to take the notice away. */
export function notify(text) {
  Object.assign(find("notice", HTMLElement), { textContent: text, hidden: !text });
}
