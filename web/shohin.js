// The package's front door. types.d.ts documents it.

import { ModelFile } from "./file.js";
import { compile, Instance } from "./instance.js";

/** @import * as Api from "./types.js" */
/** @import { News } from "./instance.js" */

/** @type {typeof Api.load} */
export async function load(
  source,
  { wasm, onProgress = () => {}, onWarning = console.warn, ...options } = {},
) {
  // Both at once: a Node stream that fails before anything listens to it ends the process.
  const [file, module] = await Promise.all([ModelFile.gather(source, onProgress), compile(wasm)]);
  const instance = await Instance.start(module);
  const total = file.length;
  let done = 0;
  const news = instance.send({ load: { bytes: total, options } }, (offset, out) => {
    file.read(offset, out);
    const percent = Math.floor((100 * done) / total);
    done += out.length;
    if (done < total && Math.floor((100 * done) / total) > percent)
      onProgress({ stage: "packing", done, total });
  });
  onProgress({ stage: "packing", done: total, total });
  return new Model(instance, news, onWarning);
}

/** @implements {Api.Model} */
class Model {
  #instance;
  #onWarning;
  /** @type {Map<number | undefined, News[]>} */
  #inboxes = new Map();
  #nextId = 0;

  /**
   * @param {Instance} instance
   * @param {News[]} news From loading.
   * @param {(text: string) => void} onWarning
   */
  constructor(instance, news, onWarning) {
    this.#instance = instance;
    this.#onWarning = onWarning;
    this.info = /** @type {Api.ModelInfo} */ (news.find(({ info }) => info)?.info);
    this.#deliver(news);
  }

  /** @type {Api.Model["chat"]} */
  chat(messages, settings = {}) {
    return this.#reply({ messages }, settings);
  }

  /** @type {Api.Model["complete"]} */
  complete(prompt, settings = {}) {
    return this.#reply(typeof prompt === "string" ? { text: prompt } : { tokens: prompt }, settings);
  }

  close() {
    this.#instance.close();
  }

  /**
   * @param {object} prompt
   * @param {Api.Settings} settings
   * @returns {Api.Reply}
   */
  #reply(prompt, { signal, seed = Math.floor(Math.random() * 2 ** 31), ...settings }) {
    // A copy, since the caller may add to its chat before it iterates.
    const question = JSON.parse(JSON.stringify({ prompt, settings: { seed, ...settings } }));
    const pieces = this.#pieces(question, signal, (summary) => Object.assign(reply, { summary }));
    /** @type {Api.Reply} */
    const reply = { [Symbol.asyncIterator]: () => pieces };
    return reply;
  }

  /**
   * @param {object} question
   * @param {AbortSignal | undefined} signal
   * @param {(summary: Api.Summary) => void} onEnd
   */
  async *#pieces(question, signal, onEnd) {
    const id = this.#nextId++;
    /** @type {News[]} */
    const inbox = [];
    const forget = () => {
      signal?.removeEventListener("abort", forget);
      if (this.#inboxes.delete(id) && this.#instance.isOpen) this.#instance.send({ forget: id });
    };
    this.#inboxes.set(id, inbox);
    // Nobody may come for the next piece.
    signal?.addEventListener("abort", forget);
    try {
      this.#deliver(this.#instance.send({ ask: { id, question } }));
      for (;;) {
        if (inbox.length === 0) await nextTask();
        signal?.throwIfAborted();
        if (inbox.length === 0) this.#deliver(this.#instance.send("step"));
        const { piece, summary, failure } = inbox.shift() ?? {};
        if (failure) throw new Error(failure);
        if (summary) return onEnd(summary);
        if (piece) yield piece;
      }
    } finally {
      forget();
    }
  }

  /** @param {News[]} news */
  #deliver(news) {
    for (const item of news) {
      if (item.warning) this.#onWarning(item.warning);
      this.#inboxes.get(item.id)?.push(item);
    }
  }
}

/** Lets messages and timers in between steps. A timer of its own would be held to 4 ms. */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}
