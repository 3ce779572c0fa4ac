// The view of a handler or a pipeline. It has a tab for each way to give a body.
// A tab has `element`, `describe()`, `take(files)`, `files` and `restore(files)`.
// It may have `present(answer, request)`, for an answer whose shape it knows.

import { showEvents, showFile, showJson } from "./answers.js";
import { FileTab, JsonTab, MultipartTab } from "./bodies.js";
import { button, field, h, switcher } from "./dom.js";
import { Exchange } from "./exchange.js";
import { filesOf } from "./request.js";
import { sampleFor } from "./samples.js";
import { lostNames, readControls, writeControls } from "./storage.js";
import { tabsForTask } from "./tasks.js";
import { acceptFiles } from "./uploads.js";

const SHOWERS = { text: showJson, events: showEvents, file: showFile };
const TAKE_A_QUERY = ["File", "Multipart"];

export class HandlerView {
  #mode;
  #tabs;
  #query = h("input.code", { placeholder: "top_k=3", spellcheck: false });
  #expects; // as the last answer was, since only the handler's code tells

  constructor(server, model) {
    this.model = model;
    const [sample, changed] = [sampleFor(model.task), () => this.exchange.code.refresh()];
    this.#expects = sample.expects ?? "text";
    this.#tabs = {
      ...tabsForTask(model.task, changed),
      JSON: new JsonTab(sample.body, changed),
      File: new FileTab(changed),
      Multipart: new MultipartTab(changed),
    };
    this.#mode = switcher("Body", Object.keys(this.#tabs), () => this.#refresh());
    if (sample.isFile && this.#mode.value === "JSON") this.#mode.choose("File");
    const pages = Object.values(this.#tabs).map((tab) => tab.element);
    const fields = h("div.stack.padded", {}, pages, field("Parameters, as a query string", this.#query));
    this.exchange = new Exchange(server, this, this.#mode.element, fields);
    this.element = this.exchange.element;
    acceptFiles(this.exchange.form, (files) => this.#tabs[this.#mode.value].take(files));
    this.#refresh();
  }

  update([model]) {
    this.model = model;
  }

  stop() {
    this.exchange.stop();
  }

  snapshot() {
    const files = Object.entries(this.#tabs).map(([name, tab]) => [name, tab.files]);
    return { mode: this.#mode.value, files, controls: readControls(this.exchange.form) };
  }

  restore({ mode, files, controls }) {
    for (const [name, some] of files) this.#tabs[name].restore(some);
    writeControls(this.exchange.form, controls);
    this.exchange.reportLoss(lostNames(files.flatMap(([, some]) => some)));
    this.#mode.choose(mode);
    this.#refresh();
  }

  describe() {
    const tab = this.#tabs[this.#mode.value];
    const typed = TAKE_A_QUERY.includes(this.#mode.value) ? this.#query.value.trim() : "";
    const { parameters = typed, ...body } = tab.describe();
    const query = String(new URLSearchParams(parameters));
    const path = `models/${encodeURIComponent(this.model.name)}${query && "?"}${query}`;
    return { path, expects: this.#expects, ...body, tab };
  }

  show(response, element, request) {
    const type = response.headers.get("content-type") ?? "";
    this.#expects = type.startsWith("text/event-stream") ? "events" : type.includes("json") ? "text" : "file";
    const { tab } = request;
    return SHOWERS[this.#expects](response, element, tab.present && ((one) => tab.present(one, request)));
  }

  /** A pipeline decodes base64 itself. */
  advise(error, request) {
    const [file, another] = error.status === 400 && request.json ? filesOf(request) : [];
    if (!file || this.model.task) return null;
    const name = another ? "Multipart" : "File";
    const move = () => {
      this.#tabs[name].take(filesOf(request).filter((one) => !this.#tabs[name].files.includes(one)));
      this.#mode.choose(name);
      this.#refresh();
      this.#tabs[name].element.querySelector("button").focus();
    };
    const hint = "In JSON a file is a base64 string. The handler may want a Pillow image, or bytes.";
    return h("div.row", {}, h("p.hint", {}, hint), button("", `Use the ${name} tab`, move));
  }

  #refresh() {
    const { JSON: json, File: file } = this.#tabs;
    if (this.#mode.value === "File" && !file.files.length && json.files.length) file.take(json.files);
    for (const [name, tab] of Object.entries(this.#tabs)) tab.element.hidden = name !== this.#mode.value;
    this.#query.parentElement.hidden = !TAKE_A_QUERY.includes(this.#mode.value);
    this.exchange.code.refresh();
  }
}
