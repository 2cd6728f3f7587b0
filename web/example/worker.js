// Keeps the model off the page's thread.

import { load } from "../shohin.js";

/** @import { Message, Model } from "../types.js" */

/** @type {Model} */
let model;
let stopper = new AbortController();

/** @param {{ source?: string | Blob, messages?: Message[] }} order With neither, it means stop. */
async function obey({ source, messages }) {
  if (source) {
    const file = typeof source === "string" ? await fetch(source) : source;
    model = await load(file, { onProgress: (progress) => postMessage({ progress }) });
    postMessage({ info: model.info });
  } else if (messages) {
    stopper = new AbortController();
    const reply = model.chat(messages, { signal: stopper.signal });
    for await (const piece of reply) postMessage({ piece });
    postMessage({ summary: reply.summary });
  } else {
    stopper.abort(new Error("Stopped."));
  }
}

self.onmessage = ({ data }) => obey(data).catch((error) => postMessage({ error: error.message }));
