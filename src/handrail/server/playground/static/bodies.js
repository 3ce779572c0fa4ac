// The tabs that every handler has: JSON, a file alone, and a multipart form. See handler.js.

import { button, field, fill, h } from "./dom.js";
import { formatJson, mapStrings, parseJson } from "./json.js";
import { Embedded } from "./request.js";
import { FILE_PLACEHOLDER } from "./samples.js";
import { keptFiles, lostNames } from "./storage.js";
import { fileChip, filePicker, withUnusedName } from "./uploads.js";

const referenceTo = (file) => `@${file.name}`;

/** In its text, "@NAME" stands for an attached file. */
export class JsonTab {
  files = [];
  #editor = h("textarea.code", { rows: 6, spellcheck: false, "aria-label": "JSON body" });
  #chips = h("ul.chips");
  #lost = [];

  constructor(sample, changed) {
    this.changed = changed;
    this.#editor.value = this.sampleText = formatJson(sample);
    const attach = filePicker("", "Attach a file", (files) => this.take(files), { multiple: true }).element;
    const hint = h("span.hint", {}, 'It goes as base64 wherever the JSON says "@" and its name.');
    this.element = h("div.stack", {}, this.#editor, h("div.row", {}, attach, hint), this.#chips);
  }

  describe() {
    const unused = new Set(this.files);
    const json = mapStrings(parseJson(this.#editor.value), (text) => {
      const file = this.files.find((one) => referenceTo(one) === text);
      if (!file && (text === FILE_PLACEHOLDER || this.#lost.some((name) => referenceTo({ name }) === text)))
        throw new Error(`Attach a file to take the place of "${text}".`);
      unused.delete(file);
      return file ? new Embedded(file) : text;
    });
    const [file] = unused;
    if (file)
      throw new Error(`Write ${JSON.stringify(referenceTo(file))} where that file goes, or remove it.`);
    return { json };
  }

  take(files) {
    const [editor, placeholder] = [this.#editor, JSON.stringify(FILE_PLACEHOLDER)];
    for (const given of files) {
      const file = withUnusedName(given, this.files);
      if (editor.value === this.sampleText && !editor.value.includes(placeholder)) {
        editor.value = formatJson({ inputs: FILE_PLACEHOLDER });
      }
      editor.value = editor.value.replace(placeholder, () => JSON.stringify(referenceTo(file)));
      this.files.push(file);
    }
    this.#refresh();
  }

  restore(files) {
    [this.files, this.#lost] = [keptFiles(files), lostNames(files)];
    this.#refresh();
  }

  #remove(file) {
    this.files = this.files.filter((other) => other !== file);
    const reference = JSON.stringify(referenceTo(file));
    this.#editor.value = this.#editor.value.replaceAll(reference, JSON.stringify(FILE_PLACEHOLDER));
    this.#refresh();
    this.element.querySelector("button").focus();
  }

  #refresh() {
    fill(
      this.#chips,
      this.files.map((file) => fileChip(file, () => this.#remove(file))),
    );
    this.changed();
  }
}

export class FileTab {
  files = []; // at most one
  #chips = h("ul.chips");

  constructor(changed, { label = "Choose a file", hint = "or drop it here. It is the whole body." } = {}) {
    this.changed = changed;
    this.picker = filePicker("", label, (files) => this.take(files));
    const zone = h("div.drop-zone", {}, this.picker.element, h("span.hint", {}, hint));
    this.element = h("div.stack", {}, zone, this.#chips);
  }

  describe() {
    if (!this.files.length) throw new Error("Choose a file to send.");
    return { file: this.files[0] };
  }

  take([file]) {
    if (!file) return;
    this.files = [file];
    fill(
      this.#chips,
      fileChip(file, () => this.#remove()),
    );
    this.changed();
  }

  restore(files) {
    this.take(keptFiles(files));
  }

  #remove() {
    this.files = [];
    fill(this.#chips);
    this.element.querySelector("button").focus();
    this.changed();
  }
}

export class MultipartTab {
  #parts = []; // of { name, text, file, element }
  #list = h("div.stack");

  constructor(changed) {
    this.changed = changed;
    const addText = button("", "Add text", () => (this.#add(null).name.focus(), changed()));
    const addFiles = filePicker("", "Add files", (files) => this.take(files), { multiple: true }).element;
    const hint = h("p.hint", {}, 'The handler gets them by name in "inputs". A repeated name gives a list.');
    this.element = h("div.stack", {}, hint, this.#list, h("div.row", {}, addText, addFiles));
  }

  /** One for each field, and null for a text. */
  get files() {
    return this.#parts.map((part) => part.file);
  }

  describe() {
    if (!this.#parts.length) throw new Error("Add a text or a file.");
    const form = this.#parts.map(({ name, text, file }) => [name.value.trim(), file ?? text.value]);
    // Clients disagree on how to write these, and curl ends a name at the sign.
    if (form.some(([name]) => !/^[^"\\=\p{C}]+$/u.test(name)))
      throw new Error("Each field needs a name, with no quote, backslash or equals sign.");
    return { form };
  }

  take(files) {
    for (const file of files) this.#add(withUnusedName(file, this.files.filter(Boolean)));
    this.changed();
  }

  /** The fields of lost files are removed only once the others have been filled in, by their numbers. */
  restore(files) {
    const parts = files.map((file) => this.#add(file instanceof File ? file : null));
    const lost = parts.filter((_, index) => typeof files[index] === "string");
    queueMicrotask(() => lost.forEach((part) => this.#remove(part)));
  }

  #add(file) {
    const name = h("input.code", { value: file ? "file" : "text", spellcheck: false });
    const part = { name, file, text: h("textarea", { rows: 1 }) };
    const remove = () => (this.#remove(part), this.element.querySelector(".picker button").focus());
    const value = file
      ? h("ul.chips", {}, fileChip(file, remove))
      : [field("Text", part.text), button(".quiet", "×", remove, { "aria-label": "Remove this text" })];
    part.element = h("fieldset.part", {}, h("legend.offscreen"), field("Name", name), value);
    this.#parts.push(part);
    this.#list.append(part.element);
    this.#number();
    return part;
  }

  #remove(part) {
    this.#parts = this.#parts.filter((other) => other !== part);
    fill(part.element);
    part.element.remove();
    this.#number();
    this.changed();
  }

  #number() {
    this.#parts.forEach(({ element }, index) => (element.firstChild.textContent = `Field ${index + 1}`));
  }
}
