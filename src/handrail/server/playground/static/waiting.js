// A line that says what a request is waiting for, and for how long.

import { h, setText } from "./dom.js";

const TICK_MS = 250;

function reasonOf(model, work) {
  if (["loading", "idle", "waking"].includes(model.state)) return "Waiting for the model to load";
  if (model.state === "restarting") return "Waiting for the model to restart";
  if (!model.waiting) return work;
  return `The model is busy: ${model.running} running, ${model.waiting} waiting`;
}

/** `currentModel` gives the last poll's record. `work` is said when nothing else holds the request up. */
export function startWaiting(currentModel, work) {
  const [reason, clock] = [h("span", { role: "status" }), h("span.clock", { "aria-hidden": true })];
  const element = h("p.waiting", {}, reason, clock);
  const began = performance.now();
  const tick = () => {
    setText(reason, reasonOf(currentModel(), work));
    setText(clock, `${((performance.now() - began) / 1000).toFixed(0)} s`);
  };
  const timer = setInterval(tick, TICK_MS);
  tick();
  return { element, stop: () => (clearInterval(timer), element.remove()) };
}
