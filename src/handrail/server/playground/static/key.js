// The API key, and the dialog that asks for it. It is kept in the tab's storage, and never in a URL.

import { notify } from "./dom.js";
import { withStorage } from "./storage.js";

const STORAGE_NAME = `handrail-key ${location.pathname}`; // one origin may proxy several servers

export class ApiKey {
  #dialog = document.getElementById("key-dialog");
  #input = document.getElementById("key");
  #forget = document.getElementById("forget-key");
  #waiters = [];

  /** `forgetViews` is called with the key's end, as the tab may pass to someone else. */
  constructor(forgetViews) {
    this.#keep(withStorage((storage) => storage.getItem(STORAGE_NAME)) ?? "");
    this.#forget.onclick = () => {
      this.#keep("");
      forgetViews();
      location.reload();
    };
    document.getElementById("key-form").onsubmit = (event) => {
      event.preventDefault();
      this.#keep(this.#input.value.trim());
      this.#input.value = "";
      for (const resolve of this.#waiters.splice(0)) resolve();
      this.#dialog.close();
    };
    // Nothing works without a key, so Escape does not dismiss the question.
    this.#dialog.onclose = () => this.#waiters.length && !this.#dialog.open && this.#dialog.showModal();
  }

  /** Resolves when a key has been given. */
  ask(complaint) {
    this.#keep("");
    notify(document.getElementById("key-error"), complaint);
    if (!this.#dialog.open) this.#dialog.showModal();
    return new Promise((resolve) => this.#waiters.push(resolve));
  }

  #keep(value) {
    this.value = value;
    this.#forget.hidden = !value;
    withStorage((storage) =>
      value ? storage.setItem(STORAGE_NAME, value) : storage.removeItem(STORAGE_NAME),
    );
  }
}
