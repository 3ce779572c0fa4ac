// The part of a Triton model's form that gives one input.

import { isHalf, packFile, packHalves } from "./binary.js";
import { checkbox, field, fill, h, notify, options } from "./dom.js";
import { parseJson } from "./json.js";
import { Embedded } from "./request.js";
import { arrange, parseShape, sampleValues, shapeText } from "./tensors.js";
import { countText } from "./units.js";
import { fileChip, filePicker } from "./uploads.js";

const SOURCES = [
  ["either", "Text or list"],
  ["text", "One text"],
  ["file", "File"],
  ["base64", "File in base64"],
];

export function tensorTitle({ name, datatype, shape }) {
  return [h("b", {}, name), " ", h("span.type", {}, `${datatype} ${shapeText(shape)}`)];
}

/** Flat or nested. Null for any other text. */
function listOfStrings(text) {
  try {
    const value = parseJson(text);
    const isList = Array.isArray(value) && value.flat(Infinity).every((one) => typeof one === "string");
    return isList ? value : null;
  } catch {
    return null;
  }
}

export class TensorField {
  #source = h("select", {}, options(SOURCES));
  #values = h("textarea.code", { rows: 1, spellcheck: false });
  #shape = h("input.code", { spellcheck: false });
  #chips = h("ul.chips");
  #reading = h("p.hint");
  file = null;

  constructor(spec, onchange) {
    this.spec = spec;
    this.onchange = onchange;
    const isText = spec.datatype === "BYTES";
    this.isText = isText;
    this.#values.value = isText ? "Hello!" : sampleValues(spec);
    this.inclusion = checkbox("Send this optional input", !spec.optional);
    this.picker = filePicker("", "Choose a file", ([file]) => this.#choose(file));
    this.fileRow = h("div.row", {}, this.picker.element, this.#chips);
    const controls = [field("Values", this.#values), this.fileRow, isText && field("Given as", this.#source)];
    this.controls = h("div.tensor-controls", {}, controls, field("Shape", this.#shape));
    const legend = h("legend", {}, tensorTitle(spec));
    const inclusion = spec.optional && this.inclusion.element;
    this.element = h("fieldset.tensor", {}, legend, inclusion, this.controls, this.#reading);
    this.element.oninput = () => this.#refresh();
    this.#refresh();
  }

  get isIncluded() {
    return this.inclusion.input.checked;
  }

  /** Its spec with `shape`, `elements` and, if JSON cannot carry those, `binary`. */
  read() {
    try {
      const { shape, elements } = this.#arrange();
      return { ...this.spec, shape, elements, binary: this.#pack(elements) };
    } catch (error) {
      throw new Error(`${this.spec.name}: ${error.message}`);
    }
  }

  #arrange() {
    return arrange(this.#value(), this.spec.shape, parseShape(this.#shape.value));
  }

  #value() {
    const source = this.#source.value;
    if (!this.isText) return parseJson(this.#values.value);
    if (source === "text") return this.#values.value;
    if (source === "either") return listOfStrings(this.#values.value) ?? this.#values.value;
    if (!this.file) throw new Error("Choose a file.");
    return [source === "file" ? this.file : new Embedded(this.file)];
  }

  #pack(elements) {
    if (this.#source.value === "file") return packFile(this.file);
    return isHalf(this.spec.datatype) ? packHalves(elements, this.spec.datatype) : null;
  }

  setFile(file) {
    this.file = file;
    fill(this.#chips, file && fileChip(file, () => this.#choose(null)));
    this.#refresh();
  }

  #choose(file) {
    this.setFile(file);
    this.picker.element.firstChild.focus();
    this.onchange();
  }

  /** Said only where the text looks like a list, and so could be meant either way. */
  #readingText() {
    const isInDoubt = this.isText && this.#source.value === "either" && /^\s*\[/.test(this.#values.value);
    if (!isInDoubt || !this.isIncluded) return "";
    const list = listOfStrings(this.#values.value);
    if (!list) return "This is not a JSON list of strings, so it is sent as one text.";
    const count = countText(list.flat(Infinity).length, "value");
    return `Sent as ${count}. To send the JSON itself, choose One text.`;
  }

  #refresh() {
    this.controls.hidden = !this.isIncluded;
    this.fileRow.hidden = !["file", "base64"].includes(this.#source.value);
    this.#values.parentElement.hidden = !this.fileRow.hidden;
    notify(this.#reading, this.#readingText());
    try {
      this.#shape.placeholder = this.#arrange().shape.join(", ");
    } catch {
      this.#shape.placeholder = ""; // `read` gives the reason
    }
  }
}
