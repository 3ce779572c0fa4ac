// The part of a Triton model's form that gives one input.

import { isHalf, packFile, packHalves } from "./binary.js";
import { checkbox, field, fill, h, options } from "./dom.js";
import { parseJson } from "./json.js";
import { Embedded } from "./request.js";
import { arrange, parseShape, sampleValues, shapeText } from "./tensors.js";
import { fileChip, filePicker } from "./uploads.js";

const SOURCES = [
  ["text", "Text"],
  ["json", "JSON list"],
  ["file", "File"],
  ["base64", "File in base64"],
];

export function tensorTitle({ name, datatype, shape }) {
  return [h("b", {}, name), " ", h("span.type", {}, `${datatype} ${shapeText(shape)}`)];
}

export class TensorField {
  #source = h("select", {}, options(SOURCES));
  #values = h("textarea.code", { rows: 1, spellcheck: false });
  #shape = h("input.code", { spellcheck: false });
  #chips = h("ul.chips");
  #file = null;

  constructor(spec, onchange) {
    this.spec = spec;
    this.onchange = onchange;
    const isText = spec.datatype === "BYTES";
    this.#source.value = isText ? "text" : "json";
    this.#values.value = isText ? "Hello!" : sampleValues(spec);
    this.inclusion = checkbox("Send this optional input", !spec.optional);
    this.picker = filePicker("", "Choose a file", ([file]) => this.#choose(file));
    this.fileRow = h("div.row", {}, this.picker.element, this.#chips);
    const controls = [field("Values", this.#values), this.fileRow, isText && field("Given as", this.#source)];
    this.controls = h("div.tensor-controls", {}, controls, field("Shape", this.#shape));
    const legend = h("legend", {}, tensorTitle(spec));
    this.element = h("fieldset.tensor", {}, legend, spec.optional && this.inclusion.element, this.controls);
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
    if (source === "text") return this.#values.value;
    if (source === "json") return parseJson(this.#values.value);
    if (!this.#file) throw new Error("Choose a file.");
    return [source === "file" ? this.#file : new Embedded(this.#file)];
  }

  #pack(elements) {
    if (this.#source.value === "file") return packFile(this.#file);
    return isHalf(this.spec.datatype) ? packHalves(elements, this.spec.datatype) : null;
  }

  #choose(file) {
    this.#file = file;
    fill(this.#chips, file && fileChip(file, () => this.#choose(null)));
    this.picker.element.firstChild.focus();
    this.#refresh();
    this.onchange();
  }

  #refresh() {
    this.controls.hidden = !this.isIncluded;
    this.fileRow.hidden = !["file", "base64"].includes(this.#source.value);
    this.#values.parentElement.hidden = !this.fileRow.hidden;
    try {
      this.#shape.placeholder = this.#arrange().shape.join(", ");
    } catch {
      this.#shape.placeholder = ""; // `read` gives the reason
    }
  }
}
