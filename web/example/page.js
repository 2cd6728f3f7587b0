/** @import { Message, ModelInfo, Piece, Progress, Summary } from "../types.js" */

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page has no #${id}`);
  return found;
}

const [url, file, prompt] = ["url", "file", "prompt"].map((id) => element(id, HTMLInputElement));
const [send, stop] = ["send", "stop"].map((id) => element(id, HTMLButtonElement));
const [chat, status] = ["chat", "status"].map((id) => element(id, HTMLElement));
const bar = element("progress", HTMLProgressElement);

/** @type {Worker | undefined} */
let worker;
/** @type {Message[]} */
let messages = [];
/** @type {{ text: HTMLElement, reasoning: HTMLElement } | undefined} */
let answer;

/** @param {string | Blob} source */
function start(source) {
  worker?.terminate();
  worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => show(data);
  worker.onerror = () => show({ error: "The worker could not start." });
  worker.postMessage({ source });
  show({ progress: { stage: "reading", done: 0 } });
  [messages, answer] = [[], undefined];
  chat.replaceChildren();
  send.disabled = stop.disabled = true;
}

/** @param {{ progress?: Progress, info?: ModelInfo, piece?: Piece, summary?: Summary, error?: string }} news */
function show({ progress, info, piece, summary, error }) {
  bar.hidden = !progress;
  if (progress) {
    if (progress.total) bar.value = progress.done / progress.total;
    else bar.removeAttribute("value");
    status.textContent = `${progress.stage === "reading" ? "Reading" : "Packing"}: ${Math.round(progress.done / 1e6)} MB`;
  } else if (info) {
    status.textContent = `Ready: ${info.architecture}, ${info.weightType}.`;
    send.disabled = false;
  } else if (piece) {
    answer?.reasoning.append(piece.reasoning);
    answer?.text.append(piece.text);
  } else {
    status.textContent = summary ? describe(summary) : (error ?? "");
    // A turn that got no answer is left out of the chat, since it may be what was refused.
    if (answer?.text.textContent) messages.push({ role: "assistant", content: answer.text.textContent });
    else if (answer) messages.pop();
    [send.disabled, stop.disabled, answer] = [!answer, true, undefined];
  }
}

/** @param {Summary} summary */
function describe({ generatedTokens, generationRate, acceptedTokens, reusedTokens }) {
  const speed = `${generatedTokens} tokens at ${generationRate.toFixed(1)} a second`;
  return `${speed}; ${acceptedTokens} guessed ahead; ${reusedTokens} of the prompt's reused.`;
}

/** @param {string} className */
function paragraph(className, textContent = "") {
  return chat.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

element("choose", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  start(new URL(url.value, location.href).href);
};
element("ask", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  messages.push({ role: "user", content: prompt.value });
  paragraph("user", prompt.value);
  answer = { reasoning: paragraph("reasoning"), text: paragraph("assistant") };
  worker?.postMessage({ messages });
  [prompt.value, send.disabled, stop.disabled, status.textContent] = ["", true, false, "Answering."];
};
file.onchange = () => file.files?.[0] && start(file.files[0]);
stop.onclick = () => worker?.postMessage({});
