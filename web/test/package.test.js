// The package under Node. conformance/test_web.py runs this, with SHOHIN_MODEL set to a model that talks.

import assert from "node:assert/strict";
import { createReadStream, openAsBlob, readFileSync } from "node:fs";
import { test } from "node:test";
import { load } from "shohin";

const path = process.env.SHOHIN_MODEL;
const bytes = readFileSync(path);
const model = await load(bytes);
const user = (content) => ({ role: "user", content });
const REPEAT = [user("Say this twice: The old pine leans over the pond, and the wind is still.")];

async function collect(reply) {
  const pieces = [];
  for await (const piece of reply) pieces.push(piece);
  const scores = pieces.map(({ token, logprob }) => [token, logprob]);
  return { text: pieces.map((piece) => piece.text).join(""), scores, ...reply.summary };
}

/** A GGUF file that is only one F32 tensor of zeros. */
async function* zeros(mebibytes) {
  const header = Buffer.alloc(96);
  header.write("GGUF\x03\0\0\0\x01");
  header.write("\x01\0\0\0\0\0\0\0w\x02", 24);
  header.writeUInt32LE(1024, 37);
  header.writeUInt32LE(256 * mebibytes, 45);
  yield header;
  const chunk = new Uint8Array(2 ** 20);
  for (let count = 0; count < mebibytes; count++) yield chunk;
}

test("it talks, a token at a time", async () => {
  const question = [user("What is the capital of France?")];
  const { text, scores, finish } = await collect(model.chat(question, { temperature: 0, maxTokens: 12 }));
  assert.match(text, /Paris/);
  assert.ok(scores.length > 3 && ["end", "length"].includes(finish));
  assert.match(model.info.device, /WebAssembly SIMD/);
});

test("speculation, the prefix cache and batching work, and change no bit", async () => {
  const settings = { seed: 1, temperature: 0.3, maxTokens: 32, logprobs: true };
  const plain = await load(bytes, { speculation: false, prefixCache: false });
  const expected = await collect(plain.chat(REPEAT, settings));
  const cold = await collect(model.chat(REPEAT, settings));
  const warm = await Promise.all([0, 1].map(() => collect(model.chat(REPEAT, settings))));
  for (const answer of [cold, ...warm]) assert.deepEqual(answer.scores, expected.scores);
  assert.ok(expected.scores[0][1] < 0 && expected.draftedTokens === 0);
  assert.ok(cold.acceptedTokens > 0);
  assert.deepEqual([warm[0].readTokens, warm[0].reusedTokens], [1, expected.readTokens - 1]);
});

test("every kind of source loads, with progress", async () => {
  const first = async (model) =>
    (await collect(model.complete([5, 6], { seed: 1, maxTokens: 1, logprobs: true }))).scores;
  const blob = await openAsBlob(path);
  const response = new Response(blob.stream(), { headers: { "content-length": blob.size } });
  for (const source of [createReadStream(path, { highWaterMark: 77_777 }), blob, response]) {
    const seen = [];
    assert.deepEqual(
      await first(await load(source, { onProgress: (progress) => seen.push(progress) })),
      await first(model),
    );
    assert.equal(seen.findLast(({ stage }) => stage === "reading").done, bytes.length);
    assert.deepEqual(seen.at(-1), { stage: "packing", done: bytes.length, total: bytes.length });
  }
});

test("an answer can be left or aborted", async () => {
  for await (const _ of model.chat(REPEAT)) break;
  const stopper = new AbortController();
  setTimeout(() => stopper.abort(new Error("enough")), 1);
  await assert.rejects(collect(model.chat(REPEAT, { signal: stopper.signal })), /enough/);
  assert.equal((await collect(model.complete("Half a pair: \ud83c", { maxTokens: 1 }))).generatedTokens, 1);
});

test("aborted answers give up their places though nobody iterates them", async () => {
  const stopper = new AbortController();
  const settings = { temperature: 0, maxTokens: 300, signal: stopper.signal };
  const left = [0, 1, 2, 3].map(() => model.complete("1, 2, 3, 4,", settings)[Symbol.asyncIterator]());
  await Promise.all(left.map((pieces) => pieces.next()));
  stopper.abort();
  // It would start from their pages only if they had gone on.
  const counting = `${Array.from({ length: 12 }, (_, index) => index + 1).join(", ")},`;
  assert.ok((await collect(model.complete(counting, { maxTokens: 1 }))).readTokens > 10);
});

test("a model too large for 32-bit memory is refused", async () => {
  await assert.rejects(
    load(ReadableStream.from(zeros(3800))),
    /too large for WebAssembly's 32-bit memory: its weights take 3.7 GiB/,
  );
  await assert.rejects(
    load(ReadableStream.from(zeros(5000))),
    /too large for WebAssembly's 32-bit memory: its file is over 4 GiB/,
  );
});

test("other faults name their cause, and leave the model usable", async () => {
  await assert.rejects(load(bytes.subarray(0, -1000)), /cut short/);
  await assert.rejects(load(Buffer.from("<!doctype html>")), /HTML page/);
  await assert.rejects(load(new Response("", { status: 404 })), /HTTP 404/);
  await assert.rejects(load(createReadStream(`${path}.absent`)), /ENOENT/);
  await assert.rejects(collect(model.complete("a", { maxTokens: -1 })), /maxTokens: /);
  await assert.rejects(load("model.gguf"), /await fetch/);
  await assert.rejects(load(bytes, { kvType: "q3" }), /kvType/);
  await assert.rejects(collect(model.chat(REPEAT, { max_tokens: 1 })), /unknown field `max_tokens`/);
  await assert.rejects(collect(model.complete([1e9])), /token/);
  await assert.rejects(collect(model.chat([])), /at least one message/);
  assert.equal((await collect(model.complete("One, two,", { maxTokens: 2 }))).finish, "length");
  model.close();
  await assert.rejects(collect(model.chat(REPEAT)), /closed/);
});
