// One description of a request, from which come both the bytes that are sent and the code that is shown.
//
//   path     relative to the server's root
//   json     the body, in which an Embedded stands for a file in base64
//   tail     if any: the Uint8Arrays and Files that follow the JSON, as Triton's binary tensors
//   file     in place of `json`: a File that is the whole body
//   expects  "text", "events" or "file"

import { formatJson, spellJson } from "./json.js";

export const JSON_LENGTH_HEADER = "Inference-Header-Content-Length";

export class Embedded {
  constructor(file, prefix = "") {
    this.file = file;
    this.prefix = prefix;
  }
}

/** The JSON's text, cut where a file's base64 goes: text, File, text and so on. */
export function jsonPieces(json) {
  const files = [];
  // JSON never holds a bare NUL, so one can mark each place.
  const spell = (leaf) =>
    leaf instanceof Embedded ? (files.push(leaf.file), `"${leaf.prefix}\0"`) : spellJson(leaf);
  return formatJson(json, spell)
    .split("\0")
    .flatMap((text, index) => (index < files.length ? [text, files[index]] : [text]));
}

function jsonBytes(json) {
  const sizeOf = (piece) => (piece instanceof File ? 4 * Math.ceil(piece.size / 3) : new Blob([piece]).size);
  return jsonPieces(json).reduce((sum, piece) => sum + sizeOf(piece), 0);
}

export function bodyBytes({ json, tail = [], file }) {
  return file ? file.size : jsonBytes(json) + new Blob(tail).size;
}

export function filesOf({ json, tail = [], file }) {
  return file ? [file] : [...new Set([...jsonPieces(json), ...tail])].filter((one) => one instanceof File);
}

export function headersOf({ json, tail = [], file }) {
  if (file) return { "Content-Type": file.type || "application/octet-stream" };
  if (!tail.length) return { "Content-Type": "application/json" };
  return { "Content-Type": "application/octet-stream", [JSON_LENGTH_HEADER]: String(jsonBytes(json)) };
}

export async function bodyOf({ json, tail = [], file }) {
  if (file) return file;
  const pieces = jsonPieces(json).map((piece) => (piece instanceof File ? readBase64(piece) : piece));
  return new Blob([...(await Promise.all(pieces)), ...tail]);
}

function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "");
    reader.onerror = () => reject(new Error(`${file.name} can no longer be read; choose it again.`));
    reader.readAsDataURL(file);
  });
}
