// Builds shohin.wasm, beside this file or at the path that is given.

import { execFileSync } from "node:child_process";
import { copyFileSync } from "node:fs";

const flags = ["--package=shohin-web", "--target=wasm32-unknown-unknown", "--profile=web"];
const report = execFileSync("cargo", ["build", ...flags, "--message-format=json-render-diagnostics"], {
  cwd: import.meta.dirname,
  encoding: "utf8",
  stdio: ["ignore", "pipe", "inherit"],
});
const built = report
  .trim()
  .split("\n")
  .flatMap((line) => JSON.parse(line).filenames ?? []);
copyFileSync(
  built.findLast((path) => path.endsWith(".wasm")),
  process.argv[2] ?? `${import.meta.dirname}/shohin.wasm`,
);
