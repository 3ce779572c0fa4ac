// Send and Stop. They are two buttons, as one that changed its meaning could do so under the pointer.

import { button } from "./dom.js";

/** By then the first may have been answered, or have scrolled something else under the pointer. */
function swallowRepeatedClicks() {
  const swallow = (event) => {
    if (event.detail < 2) return removeEventListener("click", swallow, true);
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", swallow, true);
}

export class SendControls {
  #stopper = null;
  stopButton = button("", "Stop", () => this.stop(), { hidden: true, title: "Escape" });

  constructor(send) {
    this.sendButton = button(".primary", "Send", () => (swallowRepeatedClicks(), send()));
  }

  get isBusy() {
    return Boolean(this.#stopper);
  }

  /** Returns the signal that stops the request. */
  begin() {
    this.#set(new AbortController());
    return this.#stopper.signal;
  }

  end() {
    this.#set(null);
  }

  stop() {
    this.#stopper?.abort();
  }

  #set(stopper) {
    this.#stopper = stopper;
    this.stopButton.hidden = !stopper;
    this.sendButton.ariaDisabled = this.isBusy; // unlike `disabled`, this leaves it the focus
  }
}
