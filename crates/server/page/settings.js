// The settings dialog, and the theme. A field that is left empty leaves the choice to the server.

import { connect, server } from "./connection.js";
import { find, make } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

/** @type {Record<string, {least: number, most: number, isWhole?: boolean}>} */
const NUMBERS = {
  temperature: { least: 0, most: 100 },
  top_k: { least: 0, most: 1_000_000, isWhole: true },
  top_p: { least: 0, most: 1 },
  min_p: { least: 0, most: 1 },
  repeat_penalty: { least: 0.001, most: 100 },
  presence_penalty: { least: -100, most: 100 },
  max_tokens: { least: 1, most: 1_000_000_000, isWhole: true },
  seed: { least: 0, most: Number.MAX_SAFE_INTEGER, isWhole: true },
  thinking_budget_tokens: { least: 0, most: 1_000_000_000, isWhole: true },
};

const dialog = find("settings", HTMLDialogElement);
const form = find("settings-form", HTMLFormElement);
const fields = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name]")]);

/**
 * A decimal comma is read as a point. In a whole number either could mean thousands, so both are refused.
 * @param {string} name
 * @param {string} text
 * @returns {number | undefined} Nothing if it is not a number that suits the setting.
 */
function readNumber(name, text) {
  const { least, most, isWhole } = NUMBERS[name];
  const plain = text.normalize("NFKC").trim().replace("−", "-").replace(",", ".");
  const isNumber = (isWhole ? /^\d+$/ : /^-?(\d+\.?\d*|\.\d+)(e-?\d+)?$/).test(plain);
  return isNumber && Number(plain) >= least && Number(plain) <= most ? Number(plain) : undefined;
}

/**
 * @param {string} name
 * @param {string} [text]
 */
function isBad(name, text = "") {
  return name in NUMBERS && text.trim() !== "" && readNumber(name, text) === undefined;
}

/** Writes under each bad field what it takes, and returns whether there was none. */
function checkFields() {
  for (const fault of form.querySelectorAll(".failure")) fault.remove();
  const bad = fields.filter(({ name, value }) => isBad(name, value));
  for (const field of fields) field.ariaInvalid = String(bad.includes(field));
  for (const field of bad) {
    const { least, most, isWhole } = NUMBERS[field.name];
    const fault = `Give a ${isWhole ? "whole " : ""}number from ${least} to ${most}.`;
    field.after(make("span", { className: "failure", role: "alert" }, fault));
  }
  bad[0]?.focus();
  return bad.length === 0;
}

/** @returns {Record<string, string | number>} Those of `--webui-config`. */
function serversSettings() {
  const { systemMessage: system, ...others } = server.properties.webui_settings ?? {};
  return { system, ...others };
}

export function openSettings() {
  const saved = loadSettings();
  const defaults = { ...server.properties.default_generation_settings?.params, ...serversSettings() };
  for (const field of fields) {
    field.value = saved[field.name] ?? "";
    const none = field.name === "seed" ? "Random" : "No limit";
    const usual = defaults[field.name];
    if (usual !== undefined) field.placeholder = usual === -1 ? none : String(usual);
  }
  if (!dialog.open) dialog.showModal();
  checkFields();
}

/** Whether a request can be made. If an older page has saved a bad value, it opens the dialog at that field. */
export function areSettingsUsable() {
  const areUsable = Object.entries(loadSettings()).every(([name, text]) => !isBad(name, text));
  if (!areUsable) openSettings();
  return areUsable;
}

/** @returns {{system?: string} & Record<string, unknown>} The system prompt, and the other fields of a request. */
export function requestSettings() {
  const saved = loadSettings();
  const defaults = serversSettings();
  const value = (/** @type {string} */ name) => {
    if (!saved[name]?.trim()) return defaults[name] === "" ? undefined : defaults[name];
    return name in NUMBERS ? readNumber(name, saved[name]) : saved[name];
  };
  return Object.fromEntries(
    fields.filter(({ name }) => name !== "key").map(({ name }) => [name, value(name)]),
  );
}

export function applyTheme() {
  document.documentElement.dataset.theme = loadSettings().theme ?? String(serversSettings().theme ?? "");
}

function switchTheme() {
  const chosen = document.documentElement.dataset.theme;
  const isDark =
    chosen === "dark" || (chosen !== "light" && matchMedia("(prefers-color-scheme: dark)").matches);
  saveSettings({ theme: isDark ? "light" : "dark" });
  applyTheme();
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (!checkFields()) return;
  const clean = (/** @type {HTMLInputElement} */ { name, value }) =>
    name in NUMBERS ? String(readNumber(name, value) ?? "") : value;
  saveSettings(Object.fromEntries(fields.map((field) => [field.name, clean(field)])));
  dialog.close();
  connect();
};
form.onreset = (event) => {
  event.preventDefault();
  for (const field of fields.filter(({ name }) => name !== "key")) field.value = "";
  checkFields();
};
find("cancel-settings", HTMLElement).onclick = () => dialog.close();
find("open-settings", HTMLElement).onclick = openSettings;
find("theme", HTMLElement).onclick = switchTheme;
