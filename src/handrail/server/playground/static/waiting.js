// A line that says what a request is waiting for, and for how long.

import { h, setText } from "./dom.js";

const TICK_MS = 250;
const WORK = {
  prepare: "Preparing the prompt",
  media: "Reading the files",
  prefill: "Reading the prompt",
  compute: "The model is working",
};

/** The server tells the phases of all of a model's requests, so only what holds for each is said of ours. */
function reasonOf({ state, running, waiting, phases }, isFresh, work) {
  if (["loading", "idle", "waking"].includes(state)) return "Waiting for the model to load";
  if (state === "restarting") return "Waiting for the model to restart";
  if (!isFresh || !(running + waiting)) return "Sending the request";
  if (waiting && running) return `The model is busy: ${running} running, ${waiting} waiting`;
  if (waiting) return "Waiting in the model's queue";
  const early = phases.filter((phase) => phase !== "decode");
  return (early.length === 1 && work[early[0]]) || "Waiting for the answer";
}

/** `currentModel` gives the last poll's record. `media` is said while files are being decoded. */
export function startWaiting(currentModel, media = WORK.media) {
  const [reason, clock] = [h("span", { role: "status" }), h("span.clock", { "aria-hidden": true })];
  const element = h("p.waiting", {}, reason, clock);
  const [began, before] = [performance.now(), currentModel()];
  const tick = () => {
    setText(reason, reasonOf(currentModel(), currentModel() !== before, { ...WORK, media }));
    setText(clock, `${((performance.now() - began) / 1000).toFixed(0)} s`);
  };
  const timer = setInterval(tick, TICK_MS);
  tick();
  return { element, stop: () => (clearInterval(timer), element.remove()) };
}
