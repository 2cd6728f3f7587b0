// Prints the rates of plain prefill and decoding, for tools/compare.py: node bench.js MODEL [WASM].

import { createReadStream, readFileSync } from "node:fs";
import { load } from "./shohin.js";

const [path, wasm] = process.argv.slice(2);
const options = { wasm: wasm && readFileSync(wasm), speculation: false, prefixCache: false };
const model = await load(createReadStream(path, { highWaterMark: 2 ** 20 }), options);

async function run(promptTokens, maxTokens) {
  const reply = model.complete(
    Array.from({ length: promptTokens }, (_, index) => 100 + index),
    { maxTokens, seed: 1, temperature: 2 },
  );
  for await (const _ of reply);
  return reply.summary;
}

// The engine compiles a function properly only once it is hot.
await run(16, 4);
const { promptRate, generationRate } = await run(32, 17);
console.log(JSON.stringify({ prefill: promptRate, decode: generationRate }));
