// Asking the server.

import { loadSettings } from "./store.js";

export class Refusal extends Error {
  status = 0;
  /** @type {Record<string, any>} The server's `error` object. */
  details = {};
}

/**
 * @param {string} route
 * @param {object} [body] With one, it is a POST.
 * @param {AbortSignal} [signal]
 */
async function ask(route, body, signal) {
  const key = loadSettings().key?.trim();
  // A header cannot carry other characters, so the server could only have refused it.
  if (/[^ -~]/.test(key ?? "")) throw Object.assign(new Refusal(), { status: 401 });
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The server answered HTTP ${response.status}.`;
  throw Object.assign(new Refusal(message), { status: response.status, details: error ?? {} });
}

/**
 * @param {string} route
 * @param {object} [body]
 */
export async function askForJson(route, body) {
  return (await ask(route, body)).json();
}

/**
 * The lines of a streamed answer.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} signal
 */
async function* linesOf(route, body, signal) {
  const reader = (await ask(route, body, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let next = await reader?.read(); next && !next.done; next = await reader?.read()) {
    const lines = (unfinished + next.value).split("\n");
    unfinished = lines.pop() ?? "";
    yield* lines.filter(Boolean);
  }
  throw new TypeError("the connection broke off");
}

/**
 * The chunks of a chat completion. A keep-alive is an empty one.
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function* streamChat(request, signal) {
  const extras = { stream: true, return_drafted: true, return_progress: true, timings_per_token: true };
  for await (const line of linesOf("v1/chat/completions", { ...request, ...extras }, signal)) {
    if (line === "data: [DONE]") return;
    const chunk = line.startsWith("data: ") ? JSON.parse(line.slice("data: ".length)) : {};
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk;
  }
}

/**
 * Has the server download a model, and yields the bytes that have arrived and their total.
 * @param {string} model
 * @param {AbortSignal} signal
 */
export async function* download(model, signal) {
  const files = new Map();
  const sum = (/** @type {string} */ field) =>
    [...files.values()].reduce((total, file) => total + file[field], 0);
  for await (const line of linesOf("api/pull", { model }, signal)) {
    const update = JSON.parse(line);
    if (update.error) throw new Refusal(update.error);
    if (update.status === "success") return;
    if (update.digest) files.set(update.digest, update);
    yield [sum("completed"), sum("total")];
  }
}

/** @param {unknown} error */
export function isKeyRefusal(error) {
  return error instanceof Refusal && error.status === 401;
}

/**
 * What went wrong, and what the user can do.
 * @param {unknown} error
 */
export function explain(error) {
  if (error instanceof TypeError) return "The server cannot be reached.";
  if (!(error instanceof Refusal)) return String(/** @type {Error} */ (error).message);
  if (isKeyRefusal(error)) {
    const key = loadSettings().key?.trim();
    if (!key) return "This server needs an API key.";
    return `The API key was refused${/[^ -~]/.test(key) ? ": it has curly quotes or other unusual characters" : ""}.`;
  }
  const { n_prompt_tokens: tokens, n_ctx: context } = error.details;
  if (!context) return error.message;
  const [needed, room] = [tokens, context].map((count) => count.toLocaleString("en"));
  return `With this message the chat has ${needed} tokens, and the model holds ${room}. Edit it to be shorter, or start a new chat.`;
}
