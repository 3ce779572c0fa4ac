// The part of a Triton model's form that places a request in a sequence.

import { checkbox, field, h } from "./dom.js";
import { Numeral } from "./json.js";
import { durationText } from "./units.js";

const DEFAULT_IDLE_US = 1e6;

export class SequenceField {
  #id = h("input.code", { value: String(1 + Math.floor(Math.random() * 1e6)), spellcheck: false });
  #start = checkbox("Start", true);
  #end = checkbox("End");

  /** `batching` is the config's sequence_batching. */
  constructor(batching) {
    const controls = (batching.control_input ?? []).flatMap((input) => input.control);
    this.hasTextIds = controls.some(
      (one) => one.kind === "CONTROL_SEQUENCE_CORRID" && one.data_type === "TYPE_STRING",
    );
    const idle = durationText((Number(batching.max_sequence_idle_microseconds) || DEFAULT_IDLE_US) / 1000);
    const row = h(
      "div.row.baseline",
      {},
      field("Sequence id", this.#id),
      this.#start.element,
      this.#end.element,
    );
    const hint = h("p.hint", {}, `The server ends a sequence that is idle for ${idle}.`);
    this.element = h("fieldset.tensor", {}, h("legend", {}, h("b", {}, "Sequence")), row, hint);
  }

  parameters() {
    const id = this.#id.value.trim();
    return {
      sequence_id: !this.hasTextIds && /^[1-9]\d*$/.test(id) ? new Numeral(id) : id,
      sequence_start: this.#start.input.checked,
      sequence_end: this.#end.input.checked,
    };
  }

  /** After an answer, the next request goes on with the sequence or begins a new one. */
  advance() {
    this.#start.input.checked = this.#end.input.checked;
    this.#end.input.checked = false;
  }
}
