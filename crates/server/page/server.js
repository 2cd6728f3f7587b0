// Asking the server.

import { loadSettings } from "./store.js";

export class Refusal extends Error {
  status = 0;
}

/**
 * @param {string} route
 * @param {object} [body] With one, it is a POST.
 * @param {AbortSignal} [signal]
 */
async function ask(route, body, signal) {
  const { key } = loadSettings();
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw Object.assign(new Refusal(answer.error?.message ?? response.statusText), { status: response.status });
}

export async function describe() {
  return (await ask("props")).json();
}

/**
 * @param {string} text
 * @returns {Promise<string>} Sanitised HTML.
 */
export async function renderMarkdown(text) {
  return (await (await ask("page/markdown", { text })).json()).html;
}

/**
 * The chunks of a chat completion.
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function* streamChat(request, signal) {
  const extras = { stream: true, return_drafted: true, return_progress: true, timings_per_token: true };
  const response = await ask("v1/chat/completions", { ...request, ...extras }, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let next = await reader?.read(); next && !next.done; next = await reader?.read()) {
    const events = (unfinished + next.value).split("\n\n");
    unfinished = events.pop() ?? "";
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection broke off.");
}
