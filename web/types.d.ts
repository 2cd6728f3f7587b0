/** A GGUF file. Bytes are read where they are; the others are gathered first. */
export type Source =
  ArrayBuffer | Uint8Array | Blob | Response | ReadableStream<Uint8Array> | AsyncIterable<Uint8Array>;

export interface Progress {
  /** First a stream is gathered, and then the weights are packed into the module's memory. */
  stage: "reading" | "packing";
  /** In bytes. */
  done: number;
  /** Absent for a stream that does not say how long it is. */
  total?: number;
}

/** Of these, only `kvType` has any effect on the output. */
export interface LoadOptions {
  /** The most tokens of prompt and answer together; by default as many as the model was made for. */
  context?: number;
  /** How the KV cache is stored; by default `f16`. */
  kvType?: "f16" | "q8_0" | "q4_0" | `kvarn${2 | 3 | 4 | 5 | 6 | 8}`;
  /** The most memory for the KV of running and cached answers, taken as it is used; by default 1 GiB. */
  cacheBytes?: number;
  /** Whether to guess ahead from repeats in the prompt and the answer. On by default. */
  speculation?: boolean;
  /** Whether to keep what was read, so that a chat's next turn reads only what is new. On by default. */
  prefixCache?: boolean;
  /** By default the fastest that the module has. */
  isa?: "simd128" | "portable";
  /** By default, the `shohin.wasm` beside the package's code. */
  wasm?: string | URL | BufferSource | WebAssembly.Module;
  onProgress?: (progress: Progress) => void;
  /** By default `console.warn`. */
  onWarning?: (text: string) => void;
}

export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
  /** What the assistant thought before it answered. The chat template decides whether the model sees that again. */
  reasoning?: string;
}

/** Sampling is by default as the file recommends, and as llama.cpp's where the file is silent. */
export interface Settings {
  maxTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
  /** The same seed gives the same answer. By default a new one is drawn. */
  seed?: number;
  /** Texts that end the answer, and are left out of it. */
  stop?: readonly string[];
  /** The chat template's `enable_thinking`. */
  thinking?: boolean;
  /** Whether pieces have `logprob`. */
  logprobs?: boolean;
  /** Aborting it stops the answer, and makes the reply throw its reason. */
  signal?: AbortSignal;
}

/** A token, and the text that became certain with it, which may be none. */
export interface Piece {
  text: string;
  /** What a chat's model wrote between its think tags. */
  reasoning: string;
  /** Absent from a last piece that only gives out text which was held back. */
  token?: number;
  /** Whether it was guessed ahead, and so needed no step of its own. */
  drafted: boolean;
  logprob?: number;
}

export interface Summary {
  /** The model ended its turn, wrote a stop string, reached `maxTokens`, or filled the context or the cache. */
  finish: "end" | "stop" | "length" | "context";
  seed: number;
  /** The prompt's tokens that came from the prefix cache. */
  reusedTokens: number;
  /** Its other tokens. */
  readTokens: number;
  generatedTokens: number;
  draftedTokens: number;
  acceptedTokens: number;
  /** In tokens a second. */
  promptRate: number;
  generationRate: number;
}

/** The model works while this is iterated, which can be done once. Leaving the loop stops the answer. */
export interface Reply extends AsyncIterable<Piece> {
  /** There once the last piece has been taken. */
  readonly summary?: Summary;
}

export interface ModelInfo {
  architecture: string;
  weightType: string;
  weightBytes: number;
  /** The most tokens that an answer and its prompt can have. */
  context: number;
  device: string;
}

/** It computes on the thread that calls it, so a page should keep it in a worker. Replies that overlap are batched. */
export interface Model {
  readonly info: ModelInfo;
  /** Give the whole chat each time: what earlier ones had in common with it is not read again. */
  chat(messages: readonly Message[], settings?: Settings): Reply;
  /** Continues a text or token ids, with no template. */
  complete(prompt: string | readonly number[], settings?: Settings): Reply;
  /** Lets go of its memory. Replies that are under way throw. */
  close(): void;
}

export function load(source: Source, options?: LoadOptions): Promise<Model>;
