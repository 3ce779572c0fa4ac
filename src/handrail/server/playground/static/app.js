// Polls the server, and shows the view of the model that the URL's fragment names.
// A view has `element`, `model`, `update(versions)`, `stop()`, `snapshot()` and `restore(snapshot)`.
// It outlives its model, which may come back.

import { ChatView } from "./chat.js";
import { isComposing, notify, setText } from "./dom.js";
import { HandlerView } from "./handler.js";
import { ApiKey } from "./key.js";
import { failureOf, fragmentOf, ModelList, showFacts, wantedName } from "./models.js";
import { Server } from "./server.js";
import { loadSnapshots, saveSnapshots } from "./storage.js";
import { TritonView } from "./triton.js";

const POLL_MS = 1000;
const VIEWS = { engine: ChatView, handler: HandlerView, triton: TritonView };

const byId = (id) => document.getElementById(id);
// After a restart, a name may belong to a model of another sort.
const sortOf = ({ name, kind, task }) => JSON.stringify([name, kind, task]);
const absent = (model) => ({ ...model, state: "absent", running: 0, waiting: 0, phases: [], failure: "" });

class App {
  #key = new ApiKey(() => this.#pages.clear());
  #server = new Server(this.#key, (state) => this.#take(state));
  #list = new ModelList(byId("models"));
  #versionsByName = new Map(); // each lowest first
  #loadFailures = new Map();
  // By sort, the last shown last. One from before a reload has a `snapshot`, and no `view` until it is shown.
  #pages = new Map(loadSnapshots().map((page) => [sortOf(page.model), page]));
  #shown = null;

  async run() {
    addEventListener("hashchange", () => this.#show());
    addEventListener("pagehide", () => this.#save());
    // A browser may discard a hidden tab with no other warning.
    document.addEventListener("visibilitychange", () => document.hidden && this.#save());
    addEventListener("keydown", (event) => {
      const isTaken = isComposing(event) || document.querySelector("dialog.picture");
      if (event.key === "Escape" && !isTaken) this.#shown?.stop();
    });
    // Or a file that is dropped beside its target would replace the page.
    for (const type of ["dragover", "drop"]) {
      addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    }
    for (;;) {
      await this.#server.refresh().catch((error) => this.#showTrouble(error.message));
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      while (document.hidden) {
        await new Promise((resolve) =>
          document.addEventListener("visibilitychange", resolve, { once: true }),
        );
      }
    }
  }

  #showTrouble(message) {
    notify(byId("trouble"), message);
    document.body.classList.toggle("stale", Boolean(message));
  }

  #take(state) {
    this.#showTrouble("");
    setText(byId("version"), state.version);
    this.#versionsByName = Map.groupBy(state.models, (model) => model.name);
    this.#loadFailures = new Map(state.load_failures);
    this.#show();
  }

  #show() {
    const chosen = wantedName() || [...this.#versionsByName.keys()][0];
    // So that the page stays with this model when another becomes the first.
    if (chosen && !wantedName()) history.replaceState(null, "", fragmentOf(chosen));
    const model = this.#versionsByName.get(chosen)?.at(-1);
    const former = [...this.#pages.values()].findLast((page) => page.model.name === chosen)?.model;
    this.#shown = (model ?? former) && this.#open(model ?? former);
    for (const [sort, page] of this.#pages) {
      if (!page.view) continue;
      const versions = this.#versionsByName.get(page.model.name)?.filter((one) => sortOf(one) === sort);
      page.view.element.hidden = page.view !== this.#shown;
      page.view.update(versions?.length ? versions : [absent(page.view.model)]);
    }
    const remark = former ? " What you wrote is kept for this tab." : "";
    notify(byId("no-model"), model ? "" : `No model ${chosen ? "of this name " : ""}is loaded.${remark}`);
    notify(byId("failure"), failureOf(model && this.#shown.model, this.#loadFailures.get(chosen)));
    this.#list.show(this.#versionsByName, chosen, this.#loadFailures);
    setText(byId("name"), chosen ?? "Playground");
    document.title = chosen ? `${chosen} · Handrail` : "Handrail";
    showFacts(byId("facts"), model && this.#shown.model);
  }

  #open(model) {
    const page = this.#pages.get(sortOf(model)) ?? { model };
    if (!page.view) {
      page.view = this.#restore(page) ?? new VIEWS[model.kind](this.#server, model);
      byId("views").append(page.view.element);
    }
    this.#pages.delete(sortOf(model));
    this.#pages.set(sortOf(model), page);
    return page.view;
  }

  #restore({ model, snapshot }) {
    if (!snapshot) return null;
    try {
      const view = new VIEWS[model.kind](this.#server, model);
      view.update([absent(model)]);
      view.restore(snapshot);
      return view;
    } catch {
      return null; // anything on this origin can write to the storage
    }
  }

  #save() {
    const entryOf = ({ view, ...page }) => (view ? { model: view.model, snapshot: view.snapshot() } : page);
    saveSnapshots([...this.#pages.values()].map(entryOf));
  }
}

new App().run();
