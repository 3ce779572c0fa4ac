// The list of models with their states and load, and the facts about the chosen one.

import { fill, h, setText } from "./dom.js";

export const fragmentOf = (name) => `#${encodeURIComponent(name)}`;

/** The name in the URL's fragment, which someone may have typed with no escapes. */
export function wantedName() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

function kindOf(model) {
  if (model.kind === "triton") return model.is_ensemble ? "Triton ensemble" : "Triton";
  if (model.kind === "engine") return "Engine";
  return model.task ? "Pipeline" : "Handler";
}

function loadOf(versions) {
  const total = (name) => versions.reduce((sum, model) => sum + model[name], 0);
  const share = versions.at(-1).cache_share;
  const parts = [
    total("running") && `${total("running")} running`,
    total("waiting") && `${total("waiting")} waiting`,
    total("running") && share && `cache ${Math.ceil(share * 100)}%`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Rows are changed in place, so that a poll takes neither the focus nor a click. */
export class ModelList {
  #rows = new Map();

  constructor(element) {
    this.element = element;
  }

  show(versionsByName, chosen, loadFailures) {
    const names = [...versionsByName.keys()];
    if (JSON.stringify(names) !== JSON.stringify([...this.#rows.keys()])) {
      this.#rows = new Map(names.map((name) => [name, this.#makeRow(name)]));
      fill(
        this.element,
        [...this.#rows.values()].map(({ link }) => h("li", {}, link)),
      );
    }
    for (const [name, versions] of versionsByName) {
      const [{ link, status }, model] = [this.#rows.get(name), versions.at(-1)];
      const load = loadOf(versions);
      const isReady = model.state === "ready";
      if (name === chosen && link.ariaCurrent !== "true")
        link.scrollIntoView({ block: "nearest", inline: "nearest" });
      link.ariaCurrent = name === chosen;
      link.dataset.state = isReady && load ? "busy" : model.state;
      const remark = loadFailures.has(name) && model.state !== "unavailable" && "reload failed";
      const parts = [kindOf(model), !(isReady && load) && model.state, load, remark];
      setText(status, parts.filter(Boolean).join(" · "));
    }
  }

  #makeRow(name) {
    const status = h("span.status");
    return { status, link: h("a.model", { href: fragmentOf(name) }, h("span.name", {}, name), status) };
  }
}

/** Why the model does not serve, or not in its newest form. `model` is undefined if it is not listed. */
export function failureOf(model, loadFailure) {
  const isServed = model && !["unavailable", "loading"].includes(model.state);
  const remark = isServed ? "The reload failed, and the old version goes on serving.\n" : "";
  return [model?.failure, loadFailure && remark + loadFailure].filter(Boolean).join("\n");
}

export function showFacts(list, model) {
  const facts = Object.entries(model?.details ?? {});
  if (list.textContent === facts.flat().join("")) return;
  fill(
    list,
    facts.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}
