// Finds the server, asks for a key if it wants one, and keeps what it says of itself.

import { find, keepingFocus, notify } from "./dom.js";
import { askForJson, explain, isKeyRefusal } from "./server.js";
import { changed, loadSettings, saveSettings } from "./store.js";

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {boolean} is_default
 * @property {string[]} capabilities
 * @property {{value: string}} status
 * @property {{n_ctx: number} | null} meta
 */

const RETRY_MS = 1000;
const keyForm = find("key-form", HTMLFormElement);
const keyField = find("key", HTMLInputElement);

export const server = {
  /** @type {Record<string, any>} The answer of `/props`. */
  properties: {},
  /** @type {Model[]} Those that can chat. */
  models: [],
};
/** @type {number | undefined} */
let retry;
let hasComplained = false;

/** The one that the user chose, if the server still has it. */
export function currentModel() {
  const { models } = server;
  return (
    models.find(({ id }) => id === loadSettings().model) ??
    models.find((model) => model.is_default) ??
    models.at(0)
  );
}

/** Asks the server about itself, again and again until it answers. */
export async function connect() {
  clearTimeout(retry);
  try {
    const { data } = await askForJson("models");
    server.models = data.filter((/** @type {Model} */ model) => model.capabilities?.includes("completion"));
    // Asking about a model would load it.
    const model = currentModel();
    const query = model?.status.value === "loaded" ? `?model=${encodeURIComponent(model.id)}` : "";
    server.properties = await askForJson(`props${query}`);
    keepingFocus(() => Object.assign(keyForm, { hidden: true }));
    if (hasComplained || !model) notify(model ? "" : "This server has no model that can chat.");
    hasComplained = !model;
    changed();
  } catch (error) {
    complain(error);
  }
}

/**
 * Tells the user of an error, and starts to mend it: with a field for the key, or by trying again.
 * @param {unknown} error
 */
export function complain(error) {
  notify(explain(error));
  hasComplained = true;
  if (!isKeyRefusal(error)) {
    clearTimeout(retry);
    retry = setTimeout(connect, RETRY_MS);
  } else if (keyForm.hidden) {
    keyForm.hidden = false;
    keyField.value = loadSettings().key ?? "";
    keyField.focus();
  }
}

keyForm.onsubmit = (event) => {
  event.preventDefault();
  saveSettings({ key: keyField.value.trim() });
  connect();
};
