// Shows text as code, and the panel that gives a request as curl or Python.

import { button, fill, h, notify, panel, switcher } from "./dom.js";
import { downloadLink } from "./media.js";
import { filesOf } from "./request.js";
import { curlSnippet, pythonSnippet } from "./snippets.js";

const MAX_SHOWN_CHARACTERS = 40000;
const COPIED_MS = 1500;
const WRITERS = { curl: curlSnippet, Python: pythonSnippet };

/** Nodes for the text, or for as much as a page can lay out quickly. */
export function shorten(text) {
  const left = text.length - MAX_SHOWN_CHARACTERS;
  const remark = left > 0 && h("span.cut", {}, `… and ${left.toLocaleString("en")} more characters`);
  return [text.slice(0, MAX_SHOWN_CHARACTERS), remark].filter((part) => part !== false);
}

/** The same, with JSON's keys set apart. */
export function highlight(text) {
  const [shown, ...remark] = shorten(text);
  const parts = shown.split(/((?<!\\)"[\w .-]{1,80}"(?=: ))/);
  return [...parts.map((part, index) => (index % 2 ? h("span.key", {}, part) : part)), ...remark];
}

export class CodePanel {
  #language = switcher("Language", Object.keys(WRITERS), () => this.refresh());
  #code = h("pre.code", { tabIndex: 0, role: "group", "aria-label": "Snippet" });
  #problem = h("p.hint.note", { hidden: true });
  #files = h("p.hint.note");
  #copy = button(".quiet", "Copy", () => this.#copyText(), { "aria-live": "polite" });
  #text = "";

  /** `describe` returns the request as it stands, or throws what is wrong with it. */
  constructor(server, describe) {
    this.server = server;
    this.describe = describe;
    const tools = h("div.tools", {}, this.#language.element, this.#copy);
    this.element = panel("Code", tools, this.#code, this.#problem, this.#files);
  }

  refresh() {
    let files = [];
    try {
      const request = this.describe();
      const write = WRITERS[this.#language.value];
      this.#text = write(request, this.server.urlOf(request.path), Boolean(this.server.key.value));
      files = filesOf(request);
      notify(this.#problem, "");
    } catch (error) {
      this.#text = "";
      notify(this.#problem, error.message);
    }
    fill(this.#code, highlight(this.#text));
    this.#code.hidden = this.#copy.disabled = !this.#text;
    const links = files.flatMap((file, index) => [index && ", ", downloadLink(file, file.name, file.name)]);
    fill(this.#files, "Run it in the folder that has ", links, ".");
    this.#files.hidden = !files.length;
  }

  async #copyText() {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(this.#text);
    } catch {
      // There is no such clipboard on plain HTTP beyond loopback.
      const source = h("textarea.offscreen", { value: this.#text });
      this.element.append(source);
      source.select();
      isCopied = document.execCommand("copy");
      source.remove();
      this.#copy.focus();
    }
    this.#copy.textContent = isCopied ? "Copied" : "Not copied";
    setTimeout(() => (this.#copy.textContent = "Copy"), COPIED_MS);
  }
}
