// The adapter and the options of a chat. A field that is left empty is not sent, so the model decides.

import { field, fill, h, options, panel } from "./dom.js";
import { readControls, writeControls } from "./storage.js";

const FRAMES_ON_A_CPU = 8;

const number = (limits) => h("input", { type: "number", placeholder: "default", ...limits });
const valueOf = (input) => (input.value === "" || input.disabled ? undefined : input.valueAsNumber);

export class ChatSettings {
  #adapter = h("select");
  #system = h("textarea", { rows: 1, placeholder: "none" });
  #detail = h(
    "select",
    {},
    options([
      ["", "Default"],
      ["auto", "Full"],
      ["low", "Low"],
    ]),
  );
  #frames = number({ min: 1 });
  #sampling = {
    temperature: number({ min: 0, step: "any" }),
    top_p: number({ min: 0, max: 1, step: "any" }),
    max_tokens: number({ min: 1, value: 512 }),
    seed: number({ min: 0, max: Number.MAX_SAFE_INTEGER, placeholder: "random" }),
  };
  #offered = "";
  #isChosen = { detail: false, frames: false }; // by the user, whose choice no default replaces

  constructor() {
    const { temperature, top_p, max_tokens, seed } = this.#sampling;
    const fields = [
      h("div.wide", {}, field("Adapter", this.#adapter)),
      field("Temperature", temperature),
      field("Top p", top_p),
      field("Seed", seed),
      field("Max tokens", max_tokens),
      field("Image detail", this.#detail),
      field("Max frames", this.#frames),
      h("div.wide", {}, field("System prompt", this.#system)),
    ];
    this.#detail.oninput = () => (this.#isChosen.detail = Boolean(this.#detail.value));
    this.#frames.oninput = () => (this.#isChosen.frames = true);
    const onsubmit = (event) => event.preventDefault();
    this.element = h("form", { onsubmit }, panel("Settings", null, h("div.fields", {}, fields)));
  }

  /** Fits the fields to the model. Returns whether that changed anything. */
  offer({ name, adapters, details }, takes) {
    const isOnCpu = Boolean(details.device?.startsWith("cpu"));
    const offered = JSON.stringify([adapters, takes, details.device, details.ops]);
    if (offered === this.#offered) return false;
    this.#offered = offered;
    const chosen = this.#adapter.value;
    fill(this.#adapter, options([[name, "None"], ...adapters.map((adapter) => [adapter, adapter])]));
    this.#adapter.value = adapters.includes(chosen) ? chosen : name;
    this.#adapter.closest(".wide").hidden = !adapters.length;
    this.#system.closest(".wide").hidden = !takes.chat;
    this.#detail.parentElement.hidden = !takes.images;
    this.#frames.parentElement.hidden = this.#frames.disabled = !takes.video;
    // A model that runs on transformers may have no way to honour low detail.
    const detail = isOnCpu && !details.ops.startsWith("transformers") ? "low" : "auto";
    if (!this.#isChosen.detail) this.#detail.value = details.device ? detail : "";
    if (!this.#isChosen.frames) this.#frames.value = isOnCpu ? FRAMES_ON_A_CPU : "";
    this.#detail.options[0].hidden = Boolean(details.device);
    return true;
  }

  snapshot() {
    return { controls: readControls(this.element), isChosen: this.#isChosen };
  }

  restore({ controls, isChosen }) {
    writeControls(this.element, controls);
    this.#isChosen = { ...isChosen };
  }

  read() {
    return {
      model: this.#adapter.value,
      system: this.#system.value,
      image: this.#detail.value === "low" ? { detail: "low" } : {},
      video: { max_frames: valueOf(this.#frames) },
      sampling: Object.fromEntries(
        Object.entries(this.#sampling).map(([name, input]) => [name, valueOf(input)]),
      ),
    };
  }
}
