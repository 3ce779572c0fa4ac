// Polls the server, and shows the view of the model that the URL's fragment names.
// A view has `element`, `model` and `update(versions)`.
// It lives as long as its model, so a chat survives a switch.

import { ChatView } from "./chat.js";
import { fill, notify, setText } from "./dom.js";
import { HandlerView } from "./handler.js";
import { ApiKey } from "./key.js";
import { ModelList, showFacts, wantedName } from "./models.js";
import { Server } from "./server.js";
import { TritonView } from "./triton.js";

const POLL_MS = 1000;
const VIEWS = { engine: ChatView, handler: HandlerView, triton: TritonView };

const byId = (id) => document.getElementById(id);

class App {
  #server = new Server(new ApiKey());
  #list = new ModelList(byId("models"));
  #versionsByName = new Map(); // each lowest first
  #views = new Map();

  async run() {
    addEventListener("hashchange", () => this.#show());
    // Or a file that is dropped beside its target would replace the page.
    for (const type of ["dragover", "drop"]) {
      addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    }
    for (;;) {
      await this.#refresh();
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      while (document.hidden) {
        await new Promise((resolve) =>
          document.addEventListener("visibilitychange", resolve, { once: true }),
        );
      }
    }
  }

  async #refresh() {
    const state = await this.#server.readState().catch((error) => notify(byId("trouble"), error.message));
    document.body.classList.toggle("stale", !state);
    if (!state) return;
    notify(byId("trouble"), "");
    setText(byId("version"), state.version);
    this.#versionsByName = Map.groupBy(state.models, (model) => model.name);
    this.#show();
  }

  #show() {
    for (const [name, view] of this.#views) {
      // After a restart, the name may belong to a model of another sort.
      const now = this.#versionsByName.get(name)?.at(-1);
      if (now?.kind !== view.model.kind || now.task !== view.model.task) this.#drop(name, view);
    }
    const chosen = wantedName() || [...this.#versionsByName.keys()][0];
    const model = this.#versionsByName.get(chosen)?.at(-1);
    notify(byId("no-model"), model ? "" : `No model ${chosen ? "of this name " : ""}is loaded.`);
    this.#list.show(this.#versionsByName, chosen);
    setText(byId("name"), chosen ?? "Playground");
    document.title = chosen ? `${chosen} · Handrail` : "Handrail";
    if (model && !this.#views.has(chosen)) {
      this.#views.set(chosen, new VIEWS[model.kind](this.#server, model));
      byId("views").append(this.#views.get(chosen).element);
    }
    for (const [name, view] of this.#views) {
      view.element.hidden = name !== chosen;
      view.update(this.#versionsByName.get(name));
    }
    showFacts(byId("facts"), this.#views.get(chosen)?.model);
  }

  #drop(name, view) {
    fill(view.element);
    view.element.remove();
    this.#views.delete(name);
  }
}

new App().run();
