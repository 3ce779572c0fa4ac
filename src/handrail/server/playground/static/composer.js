// Where the next message is written, with its pictures and clips.

import { fill, h, isComposing, notify } from "./dom.js";
import { fileChip, filePicker, withUnusedName } from "./uploads.js";

// Browsers give some containers no type, or a wrong one.
const CLIP_NAME = /\.(3gp|avi|flv|m2ts|mkv|mov|mp4|mpe?g|ogv|ts|webm)$/i;

export const isClip = (file) => file.type.startsWith("video/") || CLIP_NAME.test(file.name);

export const joinTurns = (...turns) => ({
  text: turns.flatMap((turn) => turn?.text || []).join("\n\n"),
  files: turns.flatMap((turn) => turn?.files ?? []),
});

export class Composer {
  #files = [];
  #takes = {};
  #text = h("textarea", { rows: 2, "aria-label": "Message" });
  #chips = h("ul.chips");
  #problem = h("p.error", { role: "alert", hidden: true });
  #picker = filePicker(".quiet", "Attach", (files) => this.attach(files), { multiple: true });

  constructor(chat, { stopButton, sendButton }) {
    this.chat = chat;
    const hint = h("span.hint.keys", {}, "Enter sends · Shift+Enter breaks a line");
    const actions = h("div.actions", {}, this.#picker.element, hint, stopButton, sendButton);
    this.element = h("div.composer", {}, this.#problem, this.#chips, this.#text, actions);
    this.#text.oninput = chat.changed;
    this.#text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      event.preventDefault();
      chat.send();
    };
  }

  offer(takes) {
    this.#takes = takes;
    const what = takes.video ? "an image or a clip" : "an image";
    this.#picker.element.hidden = !takes.images;
    this.#picker.input.accept = takes.video ? "image/*,video/*,.mkv,.flv,.ts" : "image/*";
    const invitation = takes.chat ? "Ask something" : "Begin a text for the model to continue on its own";
    this.#text.placeholder = takes.images ? `${invitation}, or drop in ${what}` : invitation;
  }

  attach(files) {
    const objections = files.map((file) => this.#objectionTo(file));
    for (const file of files.filter((_, index) => !objections[index])) {
      this.#files.push(withUnusedName(file, [...this.chat.earlierFiles(), ...this.#files]));
    }
    this.report(objections.filter(Boolean).join("\n"));
    this.#showFiles();
    this.focus();
  }

  /** The user's turn, or null if there is nothing to send. */
  draft() {
    const text = this.#text.value.trim();
    return text || this.#files.length ? { role: "user", text, files: [...this.#files] } : null;
  }

  clear() {
    this.report("");
    this.#setDraft({ text: "", files: [] });
  }

  /** Puts a question before whatever has been written since. */
  giveBack(question) {
    this.#setDraft(joinTurns(question, { text: this.#text.value, files: this.#files }));
  }

  report(problem) {
    notify(this.#problem, problem);
  }

  focus() {
    this.#text.focus();
  }

  #objectionTo(file) {
    if (!this.#takes.images) return `This model reads only text, and not ${file.name}.`;
    if (isClip(file)) return this.#takes.video ? "" : `${file.name} is a clip, and this model reads none.`;
    return !file.type || file.type.startsWith("image/") ? "" : `${file.name} is neither an image nor a clip.`;
  }

  #setDraft({ text, files }) {
    this.#text.value = text;
    this.#files = [...files];
    this.#showFiles();
  }

  #showFiles() {
    const remove = (file) => {
      this.#files = this.#files.filter((other) => other !== file);
      this.#showFiles();
      this.focus();
    };
    fill(
      this.#chips,
      this.#files.map((file) => fileChip(file, () => remove(file))),
    );
    this.chat.changed();
  }
}
