// One description of a request, from which come both the bytes that are sent and the code that is shown.
//
//   path     relative to the server's root
//   json     the body, in which an Embedded stands for a file in base64
//   tail     if any: the Uint8Arrays and Files that follow the JSON, as Triton's binary tensors
//   file     in place of `json`: a File that is the whole body
//   form     in place of `json`: the [name, text or File] of each field of a multipart form
//   expects  "text", "events" or "file"
//   textAt   if any: the keys that lead from an event's choice to its piece of the reply

import { formatJson, spellJson } from "./json.js";

export const JSON_LENGTH_HEADER = "Inference-Header-Content-Length";
const BOUNDARY = `handrail-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

export const typeOf = (file) => file.type || "application/octet-stream";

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

/** Written here, as a browser's FormData would change a text's line breaks, and cannot tell its size. */
function multipartBody(form) {
  const escape = (name) => name.replace(/["\\\r\n]/g, encodeURIComponent);
  const headOf = (name, value) =>
    `--${BOUNDARY}\r\nContent-Disposition: form-data; name="${name}"` +
    (value instanceof File ? `; filename="${escape(value.name)}"\r\nContent-Type: ${typeOf(value)}` : "");
  const parts = form.flatMap(([name, value]) => [headOf(name, value), "\r\n\r\n", value, "\r\n"]);
  return new Blob([...parts, `--${BOUNDARY}--\r\n`]);
}

export function bodyBytes({ json, tail = [], file, form }) {
  if (form) return multipartBody(form).size;
  return file ? file.size : jsonBytes(json) + new Blob(tail).size;
}

export function filesOf({ json, tail = [], file, form }) {
  const parts = file ? [file] : (form?.flat() ?? [...jsonPieces(json), ...tail]);
  return [...new Set(parts)].filter((one) => one instanceof File);
}

/** A form has none here, as each client chooses its own boundary. */
export function headersOf({ json, tail = [], file, form }) {
  if (form) return {};
  if (file) return { "Content-Type": typeOf(file) };
  if (!tail.length) return { "Content-Type": "application/json" };
  return { "Content-Type": "application/octet-stream", [JSON_LENGTH_HEADER]: String(jsonBytes(json)) };
}

/** The body and headers for `fetch`, which would report a file that has gone as a network error. */
export async function encode(request) {
  const { json, tail = [], file, form } = request;
  const check = (one) => one.slice(0, 1).arrayBuffer().catch(() => Promise.reject(goneError(one)));
  await Promise.all(filesOf(request).map(check));
  if (form) {
    const headers = { "Content-Type": `multipart/form-data; boundary=${BOUNDARY}` };
    return { body: multipartBody(form), headers };
  }
  if (file) return { body: file, headers: headersOf(request) };
  const pieces = jsonPieces(json).map((piece) => (piece instanceof File ? readBase64(piece) : piece));
  return { body: new Blob([...(await Promise.all(pieces)), ...tail]), headers: headersOf(request) };
}

const goneError = (file) => new Error(`${file.name} can no longer be read; choose it again.`);

export function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "");
    reader.onerror = () => reject(goneError(file));
    reader.readAsDataURL(file);
  });
}
