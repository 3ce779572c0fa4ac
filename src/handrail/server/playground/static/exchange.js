// What handlers and Triton models share: a form, its Send button, the answer and the code.

import { CodePanel } from "./code.js";
import { fill, h, isComposing, panel, setText } from "./dom.js";
import { durationText } from "./units.js";
import { startWaiting } from "./waiting.js";

export class Exchange {
  #stopper = null;
  #action = h("button.primary", {}, "Send");
  #status = h("span.hint", { role: "status" });
  #answer = h("div.answer", {}, h("p.empty", {}, "The answer appears here."));

  /** `view` has `model`, `describe()`, which may throw, and `show(response, element, request)`. */
  constructor(server, view, tools, fields) {
    this.server = server;
    this.view = view;
    this.code = new CodePanel(server, () => view.describe());
    const actions = h("div.actions", {}, h("span.hint.keys", {}, "Ctrl+Enter sends"), this.#action);
    this.form = h("form", {}, panel("Request", tools, fields, actions));
    this.form.oninput = () => this.code.refresh();
    this.form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#stopper) this.#stopper.abort();
      else this.#send();
    };
    this.form.onkeydown = (event) => {
      if (isComposing(event)) return;
      if (event.key === "Escape") this.#stopper?.abort();
      // Left to the browser, Enter in a one-line field would press Stop.
      const sends = event.ctrlKey || event.metaKey || event.target.matches("input");
      if (event.key !== "Enter" || !sends) return;
      event.preventDefault();
      if (!this.#stopper) this.#send();
    };
    const answer = panel("Answer", this.#status, this.#answer);
    this.element = h("div.view.exchange", {}, this.form, answer, this.code.element);
  }

  async #send() {
    const { signal } = (this.#stopper = new AbortController());
    const [began, waiting] = [
      performance.now(),
      startWaiting(() => this.view.model, "Waiting for the answer"),
    ];
    fill(this.#answer, waiting.element);
    setText(this.#action, "Stop");
    setText(this.#status, "");
    try {
      const request = this.view.describe();
      const response = await this.server.send(request, signal);
      waiting.stop();
      setText(this.#status, "Receiving");
      await this.view.show(response, this.#answer, request);
      setText(this.#status, `HTTP ${response.status} in ${durationText(performance.now() - began)}`);
    } catch (error) {
      setText(this.#status, signal.aborted ? "Stopped" : "Failed");
      if (!signal.aborted) this.#answer.append(h("p.error", { role: "alert" }, error.message));
    }
    waiting.stop();
    this.#stopper = null;
    setText(this.#action, "Send");
    this.code.refresh();
  }
}
