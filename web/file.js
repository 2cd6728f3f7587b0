// A model's file, held outside the module's memory while it is packed.

/** @import { Progress, Source } from "./types.js" */

const MEMORY_BYTES = 2 ** 32;

export class ModelFile {
  /** @type {{ start: number, bytes: Uint8Array }[]} */
  #chunks = [];
  length = 0;

  /**
   * @param {Source} source
   * @param {(progress: Progress) => void} onProgress
   */
  static async gather(source, onProgress) {
    const file = new ModelFile();
    if (source instanceof ArrayBuffer || source instanceof Uint8Array) {
      file.#add(source instanceof ArrayBuffer ? new Uint8Array(source) : source);
      return file;
    }
    const { chunks, total } = open(source);
    for await (const bytes of chunks) {
      if (!(bytes instanceof Uint8Array)) throw new TypeError("a model's stream must give Uint8Arrays");
      // A source of its own making may use one buffer over and over.
      file.#add(chunks === source ? new Uint8Array(bytes) : bytes);
      if (Math.max(file.length, total ?? 0) > MEMORY_BYTES) {
        throw new Error(
          "the model is too large for WebAssembly's 32-bit memory: its file is over 4 GiB; use a smaller model or its Q1_0 file",
        );
      }
      // A compressed response states a length that is not the file's.
      onProgress({
        stage: "reading",
        done: file.length,
        total: total && total >= file.length ? total : undefined,
      });
    }
    return file;
  }

  /** @param {Uint8Array} bytes */
  #add(bytes) {
    this.#chunks.push({ start: this.length, bytes });
    this.length += bytes.length;
  }

  /**
   * @param {number} offset
   * @param {Uint8Array} out It must not reach past the file's end.
   */
  read(offset, out) {
    let index = 0;
    for (let stride = this.#chunks.length; stride > 1; ) {
      stride = Math.ceil(stride / 2);
      if (this.#chunks[index + stride]?.start <= offset) index += stride;
    }
    for (let filled = 0; filled < out.length; index++) {
      const { start, bytes } = this.#chunks[index];
      const part = bytes.subarray(offset + filled - start, offset + out.length - start);
      out.set(part, filled);
      filled += part.length;
    }
  }
}

/**
 * @param {Exclude<Source, ArrayBuffer | Uint8Array>} source
 * @returns {{ chunks: AsyncIterable<Uint8Array>, total?: number }}
 */
function open(source) {
  if (source instanceof Response) {
    if (!source.ok || !source.body) throw new Error(`cannot fetch ${source.url}: HTTP ${source.status}`);
    return {
      chunks: chunksOf(source.body),
      total: Number(source.headers.get("content-length")) || undefined,
    };
  }
  if (source instanceof Blob) return { chunks: chunksOf(source.stream()), total: source.size };
  if (source instanceof ReadableStream) return { chunks: chunksOf(source) };
  if (Symbol.asyncIterator in Object(source)) return { chunks: source };
  throw new TypeError(
    "a model must be bytes, a Blob, a Response or a stream; for a URL, give `await fetch(url)`",
  );
}

/**
 * Safari's streams cannot be iterated.
 * @param {ReadableStream<Uint8Array>} stream
 */
async function* chunksOf(stream) {
  const reader = stream.getReader();
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } finally {
    await reader.cancel();
  }
}
