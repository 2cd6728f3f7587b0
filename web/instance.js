// The WebAssembly module: commands go in and news comes out, both as JSON. Its other half is crates/web.

/** @import { LoadOptions, ModelInfo, Piece, Summary } from "./types.js" */
/** @typedef {{ id?: number, piece?: Piece, summary?: Summary, failure?: string, refusal?: string, warning?: string, info?: ModelInfo }} News */
/** @typedef {(offset: number, out: Uint8Array) => void} ReadFile */

/**
 * @param {LoadOptions["wasm"]} wasm
 * @returns {Promise<WebAssembly.Module>}
 */
export async function compile(wasm = new URL("shohin.wasm", import.meta.url)) {
  if (wasm instanceof WebAssembly.Module) return wasm;
  const bytes =
    typeof wasm === "string" || wasm instanceof URL
      ? await download(new URL(wasm, globalThis.location?.href))
      : wasm;
  return WebAssembly.compile(bytes).catch((cause) => {
    throw new Error(`shohin.wasm is damaged, or this engine lacks WebAssembly SIMD: ${cause.message}`, {
      cause,
    });
  });
}

/**
 * @param {URL} url
 * @returns {Promise<BufferSource>}
 */
async function download(url) {
  // Node cannot fetch a file, and an import of `fs` would trouble bundlers.
  const node = Reflect.get(globalThis, "process");
  if (url.protocol === "file:" && node) return node.getBuiltinModule("fs").promises.readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${url}: HTTP ${response.status}`);
  return response.arrayBuffer();
}

export class Instance {
  /** @type {{ memory: WebAssembly.Memory, start(): void, command(length: number): void } | undefined} */
  #exports;
  #command = new Uint8Array();
  /** @type {News[]} */
  #news = [];
  /** @type {ReadFile | undefined} */
  #readFile;

  /** @param {WebAssembly.Module} module */
  static async start(module) {
    const self = new Instance();
    const decoder = new TextDecoder();
    /** @type {Record<string, (...numbers: number[]) => unknown>} */
    const shohin = {
      milliseconds: () => performance.timeOrigin + performance.now(),
      take_command: (address) => self.#bytes(address, self.#command.length).set(self.#command),
      read_file: (offset, address, length) => self.#readFile?.(offset, self.#bytes(address, length)),
      hear: (address, length) => self.#news.push(JSON.parse(decoder.decode(self.#bytes(address, length)))),
    };
    self.#exports = /** @type {any} */ ((await WebAssembly.instantiate(module, { shohin })).exports);
    self.#live().start();
    return self;
  }

  get isOpen() {
    return this.#exports !== undefined;
  }

  close() {
    this.#exports = undefined;
  }

  /**
   * Carries out a command, and throws if it is refused.
   * @param {unknown} command
   * @param {ReadFile} [readFile]
   */
  send(command, readFile) {
    const exports = this.#live();
    // Half of a surrogate pair would be escaped, which is not JSON to Rust.
    const mend = (/** @type {string} */ _, /** @type {unknown} */ value) =>
      typeof value === "string" ? value.replace(/\p{Surrogate}/gu, "\uFFFD") : value;
    this.#command = new TextEncoder().encode(JSON.stringify(command, mend));
    [this.#news, this.#readFile] = [[], readFile];
    const refusal = () => this.#news.find((news) => news.refusal)?.refusal;
    try {
      exports.command(this.#command.length);
    } catch (cause) {
      // It stopped in the middle of something, so nothing in it can be trusted.
      this.close();
      if (!(cause instanceof WebAssembly.RuntimeError)) throw cause;
      throw new Error(`the engine stopped: ${refusal() ?? "it has probably run out of memory"}`, { cause });
    } finally {
      this.#readFile = undefined;
    }
    if (refusal()) throw new Error(refusal());
    return this.#news;
  }

  #live() {
    if (!this.#exports) throw new Error("the model is closed");
    return this.#exports;
  }

  /**
   * @param {number} address From 2 GiB on, it arrives as a negative number.
   * @param {number} length
   */
  #bytes(address, length) {
    return new Uint8Array(this.#live().memory.buffer, address >>> 0, length >>> 0);
  }
}
