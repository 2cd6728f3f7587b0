// The settings dialog, and the theme. A field that is left empty leaves the choice to the server.

import { find } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

const dialog = find("settings", HTMLDialogElement);
const form = find("settings-form", HTMLFormElement);
const fields = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name]")]);

export function openSettings() {
  const saved = loadSettings();
  for (const field of fields) field.value = saved[field.name] ?? "";
  if (!dialog.open) dialog.showModal();
}

/** @param {() => void} saved */
export function watchSettings(saved) {
  form.onsubmit = (event) => {
    event.preventDefault();
    saveSettings(Object.fromEntries(fields.map((field) => [field.name, field.value])));
    dialog.close();
    saved();
  };
  form.onreset = (event) => {
    event.preventDefault();
    for (const field of fields.filter(({ name }) => name !== "key")) field.value = "";
  };
}

/** @param {Record<string, number>} defaults The server's. */
export function showDefaults(defaults) {
  for (const field of fields.filter(({ name }) => name in defaults)) {
    const none = field.name === "seed" ? "Random" : "No limit";
    field.placeholder = defaults[field.name] === -1 ? none : String(defaults[field.name]);
  }
}

/** The fields of a request, but for its messages. */
export function requestSettings() {
  const saved = loadSettings();
  const chosen = fields.filter(({ name }) => saved[name] && name !== "system" && name !== "key");
  return Object.fromEntries(
    chosen.map(({ name, type }) => [name, type === "number" ? Number(saved[name]) : saved[name]]),
  );
}

export function applyTheme() {
  document.documentElement.dataset.theme = loadSettings().theme ?? "";
}

export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  saveSettings({ theme: (loadSettings().theme ?? system) === "dark" ? "light" : "dark" });
  applyTheme();
}
