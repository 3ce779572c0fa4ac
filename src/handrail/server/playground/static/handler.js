// The view of a handler or a pipeline: JSON, in which "@NAME" stands for an attached file, or a file alone.

import { showEvents, showFile, showJson } from "./answers.js";
import { field, fill, h, switcher } from "./dom.js";
import { Exchange } from "./exchange.js";
import { formatJson, mapStrings, parseJson } from "./json.js";
import { Embedded } from "./request.js";
import { FILE_PLACEHOLDER, sampleFor } from "./samples.js";
import { acceptFiles, fileChip, filePicker, withUnusedName } from "./uploads.js";

const SHOWERS = { text: showJson, events: showEvents, file: showFile };

const referenceTo = (file) => `@${file.name}`;

export class HandlerView {
  #mode = switcher("Body", ["JSON", "File"], () => this.#refresh());
  #editor = h("textarea.code", { rows: 6, spellcheck: false, "aria-label": "JSON body" });
  #query = h("input.code", { placeholder: "top_k=3", spellcheck: false });
  #embedded = [];
  #file = null;
  #chips = h("ul.chips");
  #expects = "text"; // as the last answer was, since only the handler's code tells

  constructor(server, model) {
    this.model = model;
    const sample = sampleFor(model.task);
    this.#editor.value = this.sampleText = formatJson(sample.body);
    this.#mode.choose(sample.isFile ? "File" : "JSON");
    const take = (files) => this.#take(files);
    const attach = filePicker("", "Attach a file", take, { multiple: true }).element;
    const attachHint = h("span.hint", {}, 'It goes as base64 wherever the JSON says "@" and its name.');
    const choose = filePicker("", "Choose a file", take).element;
    const dropZone = h(
      "div.drop-zone",
      {},
      choose,
      h("span.hint", {}, "or drop it here. It is the whole body."),
    );
    this.pages = {
      JSON: h("div.stack", {}, this.#editor, h("div.row", {}, attach, attachHint)),
      File: dropZone,
    };
    const query = field("Parameters, as a query string", this.#query);
    const fields = h("div.stack.padded", {}, this.pages.JSON, this.pages.File, this.#chips, query);
    this.exchange = new Exchange(server, this, this.#mode.element, fields);
    this.element = this.exchange.element;
    acceptFiles(this.exchange.form, take);
    this.#refresh();
  }

  update([model]) {
    this.model = model;
  }

  describe() {
    const [path, expects] = [`models/${encodeURIComponent(this.model.name)}`, this.#expects];
    if (this.#mode.value === "JSON") return { path, expects, json: this.#readJson() };
    if (!this.#file) throw new Error("Choose a file to send.");
    const query = String(new URLSearchParams(this.#query.value.trim()));
    return { path: query ? `${path}?${query}` : path, expects, file: this.#file };
  }

  show(response, element) {
    const type = response.headers.get("content-type") ?? "";
    this.#expects = type.startsWith("text/event-stream") ? "events" : type.includes("json") ? "text" : "file";
    return SHOWERS[this.#expects](response, element);
  }

  #readJson() {
    const unused = new Set(this.#embedded);
    const json = mapStrings(parseJson(this.#editor.value), (text) => {
      const file = this.#embedded.find((one) => referenceTo(one) === text);
      if (!file && text === FILE_PLACEHOLDER)
        throw new Error(`Attach a file to take the place of "${text}".`);
      unused.delete(file);
      return file ? new Embedded(file) : text;
    });
    const [file] = unused;
    if (file)
      throw new Error(`Write ${JSON.stringify(referenceTo(file))} where that file goes, or remove it.`);
    return json;
  }

  #take(files) {
    if (this.#mode.value === "File") this.#file = files[0];
    else for (const file of files) this.#embed(withUnusedName(file, this.#embedded));
    this.#refresh();
  }

  #embed(file) {
    const [editor, placeholder] = [this.#editor, JSON.stringify(FILE_PLACEHOLDER)];
    if (editor.value === this.sampleText && !editor.value.includes(placeholder)) {
      editor.value = formatJson({ inputs: FILE_PLACEHOLDER });
    }
    editor.value = editor.value.replace(placeholder, () => JSON.stringify(referenceTo(file)));
    this.#embedded.push(file);
  }

  #remove(file) {
    if (file === this.#file) this.#file = null;
    else {
      this.#embedded = this.#embedded.filter((other) => other !== file);
      const reference = JSON.stringify(referenceTo(file));
      this.#editor.value = this.#editor.value.replaceAll(reference, JSON.stringify(FILE_PLACEHOLDER));
    }
    this.#refresh();
    this.pages[this.#mode.value].querySelector("button").focus();
  }

  #refresh() {
    for (const [mode, page] of Object.entries(this.pages)) page.hidden = mode !== this.#mode.value;
    this.#query.parentElement.hidden = this.#mode.value !== "File";
    const files = this.#mode.value === "JSON" ? this.#embedded : [this.#file].filter(Boolean);
    fill(
      this.#chips,
      files.map((file) => fileChip(file, () => this.#remove(file))),
    );
    this.exchange.code.refresh();
  }
}
