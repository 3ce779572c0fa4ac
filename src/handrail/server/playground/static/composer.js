// Where the next message is written, with its pictures and clips.

import { button, fill, h, isComposing, notify, setText } from "./dom.js";
import { fileChip, filePicker, withUnusedName } from "./uploads.js";

// Browsers give some containers no type, or a wrong one.
const CLIP_NAME = /\.(3gp|avi|flv|m2ts|mkv|mov|mp4|mpe?g|ogv|ts|webm)$/i;

export const isClip = (file) => file.type.startsWith("video/") || CLIP_NAME.test(file.name);

export class Composer {
  #files = [];
  #takes = {};
  #isBusy = false;
  #text = h("textarea", { rows: 2, "aria-label": "Message" });
  #chips = h("ul.chips");
  #problem = h("p.error", { role: "alert", hidden: true });
  #picker = filePicker(".quiet", "Attach", (files) => this.attach(files), { multiple: true });
  // One button for both, so that the focus stays where it is.
  #action = button(".primary", "Send", () => (this.#isBusy ? this.chat.stop() : this.chat.send()));

  constructor(chat) {
    this.chat = chat;
    const hint = h("span.hint.keys", {}, "Enter sends · Shift+Enter breaks a line");
    const actions = h("div.actions", {}, this.#picker.element, hint, this.#action);
    this.element = h("div.composer", {}, this.#problem, this.#chips, this.#text, actions);
    this.#text.oninput = chat.changed;
    this.#text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      event.preventDefault();
      chat.send();
    };
    this.element.onkeydown = (event) => {
      if (event.key === "Escape" && this.#isBusy && !isComposing(event)) chat.stop();
    };
  }

  offer(takes) {
    this.#takes = takes;
    const what = takes.video ? "an image or a clip" : "an image";
    this.#picker.element.hidden = !takes.images;
    this.#picker.input.accept = takes.video ? "image/*,video/*,.mkv,.flv,.ts" : "image/*";
    const invitation = takes.chat ? "Ask something" : "Begin a text for the model to continue";
    this.#text.placeholder = takes.images ? `${invitation}, or drop in ${what}` : invitation;
  }

  attach(files) {
    const objections = files.map((file) => this.#objectionTo(file));
    for (const file of files.filter((_, index) => !objections[index])) {
      this.#files.push(withUnusedName(file, [...this.chat.earlierFiles(), ...this.#files]));
    }
    notify(this.#problem, objections.find(Boolean) ?? "");
    this.#showFiles();
    this.focus();
  }

  /** The user's turn, or null if there is nothing to send. */
  draft() {
    const text = this.#text.value.trim();
    return text || this.#files.length ? { role: "user", text, files: [...this.#files] } : null;
  }

  begin() {
    notify(this.#problem, "");
    this.#setBusy(true);
    this.#setDraft({ text: "", files: [] });
  }

  /** A question that got no answer comes back, unless another is being written. */
  end(unanswered) {
    this.#setBusy(false);
    if (unanswered && !this.draft()) this.#setDraft(unanswered);
    else this.chat.changed();
  }

  focus() {
    this.#text.focus();
  }

  #objectionTo(file) {
    if (!this.#takes.images) return "This model reads only text.";
    if (isClip(file)) return this.#takes.video ? "" : "This model reads images, but not clips.";
    return !file.type || file.type.startsWith("image/") ? "" : `${file.name} is neither an image nor a clip.`;
  }

  #setBusy(isBusy) {
    this.#isBusy = isBusy;
    setText(this.#action, isBusy ? "Stop" : "Send");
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
