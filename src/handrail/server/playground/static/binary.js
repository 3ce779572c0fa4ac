// Triton's binary tensors, for what JSON cannot carry: 16-bit floats, and bytes that are not text.

import { Numeral, parseJson } from "./json.js";
import { JSON_LENGTH_HEADER } from "./request.js";

const LENGTH_BYTES = 4;

export const isHalf = (datatype) => datatype === "FP16" || datatype === "BF16";

function viewOf(buffer, datatype) {
  if (datatype === "FP16" && !DataView.prototype.getFloat16) throw new Error("FP16 needs a newer browser.");
  return new DataView(buffer);
}

/** BF16 is the upper half of an FP32, rounded to even. */
function bf16Bits(number) {
  const [bits] = new Uint32Array(Float32Array.of(number).buffer);
  return Number.isNaN(number) ? 0x7fc0 : (bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16;
}

function halfAt(view, offset, datatype) {
  if (datatype === "FP16") return view.getFloat16(offset, true);
  return new Float32Array(Uint32Array.of(view.getUint16(offset, true) << 16).buffer)[0];
}

export function packHalves(elements, datatype) {
  const view = viewOf(new ArrayBuffer(2 * elements.length), datatype);
  elements.forEach((element, index) => {
    if (!(element instanceof Numeral)) throw new Error("Every value must be a number.");
    const number = Number(element.text);
    if (datatype === "FP16") view.setFloat16(2 * index, number, true);
    else view.setUint16(2 * index, bf16Bits(number), true);
    if (Number.isFinite(number) && !Number.isFinite(halfAt(view, 2 * index, datatype))) {
      throw new Error(`${element} is outside the range of ${datatype}.`);
    }
  });
  return [new Uint8Array(view.buffer)];
}

/** One BYTES element: its length, then itself. */
export function packFile(file) {
  const length = new DataView(new ArrayBuffer(LENGTH_BYTES));
  length.setUint32(0, file.size, true);
  return [new Uint8Array(length.buffer), file];
}

/** Each element as text, or as a Blob if it is not UTF-8. */
function unpackStrings(buffer) {
  const [view, decoder, elements] = [new DataView(buffer), new TextDecoder("utf-8", { fatal: true }), []];
  for (let offset = 0; offset < buffer.byteLength;) {
    const start = offset + LENGTH_BYTES;
    offset = start + view.getUint32(offset, true);
    try {
      elements.push(decoder.decode(buffer.slice(start, offset)));
    } catch {
      elements.push(new Blob([buffer.slice(start, offset)]));
    }
  }
  return elements;
}

function unpack(buffer, datatype) {
  if (datatype === "BYTES") return unpackStrings(buffer);
  if (!isHalf(datatype)) return [new Blob([buffer])]; // the model's type is not its config's
  const view = viewOf(buffer, datatype);
  const numeralAt = (_, index) => new Numeral(String(halfAt(view, 2 * index, datatype)));
  return Array.from({ length: buffer.byteLength / 2 }, numeralAt);
}

/** The outputs in an answer to infer, whichever way each came. */
export async function readOutputs(body, headers) {
  const buffer = await body.arrayBuffer();
  let offset = Number(headers.get(JSON_LENGTH_HEADER) ?? buffer.byteLength);
  const document = parseJson(new TextDecoder().decode(buffer.slice(0, offset)));
  return document.get("outputs").map((output) => {
    const { name, datatype, shape, data, parameters } = Object.fromEntries(output);
    const start = offset;
    offset += Number(parameters?.get("binary_data_size") ?? 0);
    return {
      name,
      datatype,
      shape: shape.map(Number),
      elements: data ?? unpack(buffer.slice(start, offset), datatype),
    };
  });
}
