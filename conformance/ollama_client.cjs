// Drives a server with Ollama's JavaScript client: node ollama_client.cjs URL. test_ollama.py runs it.

const assert = require("node:assert/strict");
const { Ollama } = require("ollama");

const client = new Ollama({ host: process.argv[2] });
const model = "talker";
const messages = [{ role: "user", content: "What is the capital of France?" }];
const options = { temperature: 0, num_predict: 24 };

async function collect(stream) {
  const parts = [];
  for await (const part of await stream) parts.push(part);
  return parts;
}

async function main() {
  assert.match((await client.version()).version, /^\d+\.\d+\.\d+$/);
  assert.ok((await client.list()).models.some((entry) => entry.name === model));
  assert.ok((await client.show({ model })).capabilities.includes("tools"));

  const whole = await client.chat({ model, messages, options });
  const parts = await collect(client.chat({ model, messages, options, stream: true }));
  assert.match(whole.message.content, /Paris/);
  assert.equal(parts.map((part) => part.message.content).join(""), whole.message.content);
  assert.ok((await client.ps()).models.some((entry) => entry.name === model));

  const format = { type: "object", properties: { city: { enum: ["Paris", "Rome"] } }, required: ["city"] };
  const { response } = await client.generate({ model, prompt: messages[0].content, format, options });
  assert.ok(["Paris", "Rome"].includes(JSON.parse(response).city));
  await assert.rejects(client.chat({ model: "absent", messages }), { status_code: 404 });

  const name = "HuggingFaceTB/SmolLM2-135M-Instruct";
  assert.equal((await collect(client.pull({ model: name, stream: true }))).at(-1).status, "success");
  assert.equal((await client.delete({ model: name })).status, "success");
  await assert.rejects(client.pull({ model: "not a name" }), /not a hub name/);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
