// What handlers and Triton models share: a form, its Send button, the answer and the code.

import { CodePanel } from "./code.js";
import { fill, h, isComposing, notify, panel, setText } from "./dom.js";
import { SendControls } from "./sending.js";
import { lossText } from "./storage.js";
import { durationText } from "./units.js";
import { startWaiting } from "./waiting.js";

export class Exchange {
  #controls = new SendControls(() => this.#send());
  #status = h("span.hint", { role: "status" });
  #loss = h("p.hint.note", { hidden: true });
  #answer = h("div.answer", {}, h("p.empty", {}, "The answer appears here."));
  #isFollowing = false; // from Send until the user does anything else

  /**
   * `view` has `model`, `describe()`, which may throw, and `show(response, element, request)`.
   * It may have `advise(error, request)`, which gives an element to follow the error.
   */
  constructor(server, view, tools, fields) {
    this.server = server;
    this.view = view;
    this.code = new CodePanel(server, () => view.describe());
    const { sendButton, stopButton } = this.#controls;
    const actions = h("div.actions", {}, h("span.hint.keys", {}, "Ctrl+Enter sends"), sendButton);
    this.form = h("form", {}, panel("Request", tools, this.#loss, fields, actions));
    this.form.oninput = () => this.code.refresh();
    this.form.onsubmit = (event) => event.preventDefault();
    this.form.onkeydown = (event) => {
      const sends = event.ctrlKey || event.metaKey || event.target.matches("input");
      if (event.key !== "Enter" || !sends || isComposing(event)) return;
      event.preventDefault();
      this.#send();
    };
    const answer = panel("Answer", h("div.tools", {}, this.#status, stopButton), this.#answer);
    this.element = h("div.view.exchange", {}, this.form, answer, this.code.element);
    new ResizeObserver(() => this.#follow()).observe(answer);
    for (const type of ["wheel", "touchmove", "pointerdown", "keydown"]) {
      addEventListener(type, () => (this.#isFollowing = false), { capture: true, passive: true });
    }
  }

  stop() {
    this.#controls.stop();
  }

  reportLoss(fileNames) {
    notify(this.#loss, lossText(fileNames));
  }

  #follow() {
    if (this.#isFollowing) this.#answer.parentElement.scrollIntoView({ block: "nearest" });
  }

  async #send() {
    if (this.#controls.isBusy) return;
    const signal = this.#controls.begin();
    const [began, waiting] = [performance.now(), startWaiting(() => this.view.model)];
    fill(this.#answer, waiting.element);
    setText(this.#status, "");
    this.reportLoss([]);
    this.#isFollowing = true;
    this.#follow();
    let request;
    try {
      request = this.view.describe();
      const response = await this.server.send(request, signal);
      waiting.stop();
      setText(this.#status, "Receiving");
      await this.view.show(response, this.#answer, request);
      setText(this.#status, `HTTP ${response.status} in ${durationText(performance.now() - began)}`);
    } catch (error) {
      setText(this.#status, signal.aborted ? "Stopped" : "Failed");
      const parts = [h("p.error", { role: "alert" }, error.message), this.view.advise?.(error, request)];
      if (!signal.aborted) this.#answer.append(...parts.filter(Boolean));
    }
    waiting.stop();
    this.#controls.end();
    this.code.refresh();
  }
}
