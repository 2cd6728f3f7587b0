// Prints the tokens and log-probabilities of a greedy answer: node scores.js MODEL OPTIONS TOKENS, the last two as JSON.

import { readFileSync } from "node:fs";
import { load } from "shohin";

const [path, options, prompt] = process.argv.slice(2);
const model = await load(readFileSync(path), JSON.parse(options));
const scores = [];
for await (const { token, logprob } of model.complete(JSON.parse(prompt), {
  temperature: 0,
  maxTokens: 12,
  logprobs: true,
})) {
  scores.push([token, logprob]);
}
console.log(JSON.stringify(scores));
