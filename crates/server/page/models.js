// Choosing a model, and downloading one.

import { complain, connect, currentModel, server } from "./connection.js";
import { button, find, keepingFocus, make, notify, setText } from "./dom.js";
import { askForJson, download, explain } from "./server.js";
import { changed, saveSettings } from "./store.js";

const picker = find("model", HTMLSelectElement);
const opener = find("open-downloads", HTMLElement);
const dialog = find("downloads", HTMLDialogElement);
const nameField = find("download-name", HTMLInputElement);
const progress = find("download-progress", HTMLProgressElement);
const status = find("download-status", HTMLElement);
const OPENER_TEXT = opener.textContent ?? "";

/** @type {AbortController | undefined} */
let downloading;

export function showModels() {
  const names = server.models.map(({ id }) => id);
  if ([...picker.options].map(({ value }) => value).join() !== names.join()) {
    // On a phone, a repository's owner would fill the whole menu.
    const short = names.map((name) => name.slice(name.lastIndexOf("/") + 1));
    const labels = new Set(short).size === names.length ? short : names;
    picker.replaceChildren(...names.map((name, index) => new Option(labels[index], name)));
  }
  const chosen = currentModel()?.id ?? "";
  if (picker.value !== chosen) picker.value = chosen;
  opener.hidden = !server.properties.can_download;
}

/** @param {string} model */
async function choose(model) {
  saveSettings({ model });
  notify("");
  changed();
  await askForJson("models/load", { model }).catch(complain);
}

/** @param {number} bytes */
function inMegabytes(bytes) {
  return `${Math.round(bytes / 1e6).toLocaleString("en")} MB`;
}

/** @param {string} name */
async function fetchModel(name) {
  if (downloading) return;
  downloading = new AbortController();
  const { signal } = downloading;
  const before = server.models.map(({ id }) => id);
  progress.removeAttribute("value");
  find("download", HTMLElement).hidden = false;
  setText(status, `Looking up ${name}…`);
  try {
    for await (const [done, total] of download(name, signal)) {
      if (total === 0) continue;
      progress.value = done / total;
      setText(status, `${name}: ${inMegabytes(done)} of ${inMegabytes(total)}`);
      setText(opener, `Downloading: ${Math.floor(100 * progress.value)}%`);
    }
    await connect();
    const added = server.models.find(({ id }) => !before.includes(id));
    if (added) choose(added.id);
    setText(status, added ? `${added.id} is ready, and is now the model.` : `${name} is downloaded.`);
  } catch (error) {
    setText(status, signal.aborted ? `Paused. Download ${name} again to go on.` : explain(error));
    if (!dialog.open) notify(status.textContent ?? "");
  }
  downloading = undefined;
  setText(opener, OPENER_TEXT);
  if (document.activeElement?.id === "pause-download") nameField.focus();
  keepingFocus(() => Object.assign(find("download", HTMLElement), { hidden: true }));
}

/** @param {{name: string, megabytes: number}} model */
function publishedEntry({ name, megabytes }) {
  const entry = button(name, () => {
    nameField.value = name;
    nameField.focus();
  });
  entry.append(make("span", {}, inMegabytes(megabytes * 1e6)));
  return make("li", {}, entry);
}

picker.onchange = () => choose(picker.value);
opener.onclick = () => {
  find("published", HTMLElement).replaceChildren(
    ...(server.properties.published_models ?? []).map(publishedEntry),
  );
  dialog.showModal();
};
find("download-form", HTMLElement).onsubmit = (event) => {
  event.preventDefault();
  fetchModel(nameField.value.trim());
};
find("pause-download", HTMLElement).onclick = () => downloading?.abort();
find("close-downloads", HTMLElement).onclick = () => dialog.close();
