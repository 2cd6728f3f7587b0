// Pictures and text files that go with a message.

import { iconButton, make } from "./dom.js";

/** @import { Attachment } from "./store.js" */

const SERVERS_IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** Every picture is sent again with each later message, so a larger one is shrunk to `LONGEST_SIDE`. */
const LARGE_IMAGE_BYTES = 1 << 20;
const LONGEST_SIDE = 2560;
/** Several times what the longest context holds. */
const MAX_TEXT_BYTES = 8 << 20;

/**
 * @param {File} file
 * @returns {Promise<Attachment>} It throws an error that says what is wrong with the file.
 */
export async function readAttachment(file) {
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml")
    return { name: file.name, image: await readImage(file) };
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${file.name} is over the limit of 8 MB for a text file.`);
  return { name: file.name, text: await readText(file) };
}

/** @param {File} file */
export async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0") && !text.startsWith("%PDF-")) return text.replace(/\r\n?/g, "\n");
  } catch {
    // It is refused below, like any other file that is not text.
  }
  throw new Error(`${file.name} is not a picture, nor text in UTF-8 or UTF-16.`);
}

/**
 * @param {File} file
 * @returns {Promise<string>} A data URL.
 */
async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser cannot read ${file.name}. Save it as PNG or JPEG.`);
  });
  if (file.size <= LARGE_IMAGE_BYTES && SERVERS_IMAGE_TYPES.includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    return String(reader.result);
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = make("canvas", { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

/**
 * @param {Attachment} attachment
 * @param {() => void} [remove]
 */
export function attachmentEntry({ name, image }, remove) {
  const entry = make("li", {}, image ? make("img", { src: image, alt: name }) : make("span", {}, name));
  if (remove) entry.append(iconButton("×", `Remove ${name}`, remove));
  return entry;
}
