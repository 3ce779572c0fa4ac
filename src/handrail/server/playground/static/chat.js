// The view of a checkpoint that generates: a chat over OpenAI's routes.
// The log holds the turns that the model is sent, and no others.
// One with no chat template continues each message instead, with no history.

import { ChatLog } from "./chat-log.js";
import { ChatSettings } from "./chat-settings.js";
import { CodePanel } from "./code.js";
import { Composer, isClip, joinTurns } from "./composer.js";
import { button, h, panel } from "./dom.js";
import { Embedded, typeOf } from "./request.js";
import { SendControls } from "./sending.js";
import { errorMessage, readEvents } from "./server.js";
import { keptFiles, lossText, lostNames } from "./storage.js";
import { earlierReplyElement, questionElement, Reply } from "./turns.js";
import { acceptFiles } from "./uploads.js";
import { startWaiting } from "./waiting.js";

const FIRST_EXAMPLE = { role: "user", text: "Hello!", files: [] };

const hasTemplate = (model) => model.details.chat !== "no template";

export class ChatView {
  #turns = []; // of { role, text, files }
  #asking = null; // the question on its way, and its reply
  #leftovers = []; // in the log but not in the history, until the next question
  #controls = new SendControls(() => this.#send());
  #log = new ChatLog();
  #settings = new ChatSettings();
  #composer = new Composer(
    {
      send: () => this.#send(),
      changed: () => this.#code.refresh(),
      earlierFiles: () => this.#turnsSoFar().flatMap((turn) => turn.files),
    },
    this.#controls,
  );
  #code;

  constructor(server, model) {
    this.server = server;
    this.model = model;
    this.#code = new CodePanel(server, () => this.#describeDraft());
    this.#settings.element.oninput = () => this.#code.refresh();
    const chat = panel(
      "Chat",
      button(".quiet", "New chat", () => this.#clear()),
      this.#log.element,
      this.#composer.element,
    );
    chat.classList.add("chat");
    acceptFiles(chat, (files) => this.#composer.attach(files));
    this.element = h("div.view", {}, chat, h("div.column", {}, this.#settings.element, this.#code.element));
  }

  update([model]) {
    this.model = model;
    // Until it has loaded, a model is offered everything, and may refuse.
    const reads = model.details.reads ?? "text, images, video";
    const chat = hasTemplate(model);
    const takes = { chat, images: chat && reads.includes("images"), video: chat && reads.includes("video") };
    this.#composer.offer(takes);
    if (this.#settings.offer(model, takes)) this.#code.refresh();
  }

  stop() {
    this.#controls.stop();
  }

  /** A reload ends a request as Stop does. */
  snapshot() {
    const { question, reply } = this.#asking ?? {};
    const turns = reply?.text ? [...this.#turnsSoFar(), turnOf(reply)] : this.#turns;
    const draft = joinTurns(reply?.text ? null : question, this.#composer.draft());
    return { draft, turns, settings: this.#settings.snapshot() };
  }

  restore({ turns, draft, settings, isShortened }) {
    this.#settings.restore(settings);
    this.#turns = turns.map(({ files, lost = [], ...turn }) => ({
      ...turn,
      files: keptFiles(files),
      lost: [...lost, ...lostNames(files)],
    }));
    if (isShortened) this.#log.append(h("p.hint", {}, "Earlier turns were not kept, and are not sent."));
    const elementOf = (turn) => (turn.role === "user" ? questionElement(turn) : earlierReplyElement(turn));
    this.#log.append(...this.#turns.map(elementOf));
    this.#composer.giveBack({ text: draft.text, files: keptFiles(draft.files) });
    this.#composer.report(lossText(lostNames(draft.files)));
  }

  #turnsSoFar() {
    return this.#asking ? [...this.#turns, this.#asking.question] : this.#turns;
  }

  /** The request that the draft would make. With no draft, the last one. */
  #describeDraft() {
    const [draft, turns] = [this.#composer.draft(), this.#turnsSoFar()];
    const asked = turns.slice(0, turns.findLastIndex((turn) => turn.role === "user") + 1);
    return this.#describe(draft ? [...turns, draft] : asked.length ? asked : [FIRST_EXAMPLE]);
  }

  #describe(turns) {
    const { model, system, image, video, sampling } = this.#settings.read();
    const messages = turns.map((turn) => messageOf(turn, image, video));
    if (system) messages.unshift({ role: "system", content: system });
    const isChat = hasTemplate(this.model);
    const input = isChat ? { messages } : { prompt: messages.at(-1).content };
    return {
      path: isChat ? "v1/chat/completions" : "v1/completions",
      json: { model, ...input, ...sampling, stream: true, stream_options: { include_usage: true } },
      expects: "events",
      textAt: isChat ? ["delta", "content"] : ["text"],
    };
  }

  /** The route and the defaults depend on what a load finds. Any request loads a model, and this is cheap. */
  async #awaitFirstLoad(signal) {
    if (this.model.details.device) return;
    const path = `models/${encodeURIComponent(this.model.name)}/tokenize`;
    await this.server.send({ path, json: { inputs: "a" } }, signal);
    await this.server.refresh();
  }

  async #send() {
    const [question, turns] = [this.#composer.draft(), this.#turns];
    if (!question || this.#controls.isBusy || !this.#settings.element.reportValidity()) return;
    const signal = this.#controls.begin();
    const files = [...turns, question].flatMap((turn) => turn.files);
    const waiting = startWaiting(() => this.model, mediaWorkOf(files));
    const { model } = this.#settings.read();
    const reply = new Reply(waiting, model === this.model.name ? "" : model);
    const asked = questionElement(question);
    this.#asking = { question, reply };
    this.#composer.clear();
    this.#log.remove(...this.#leftovers.splice(0));
    this.#log.append(asked, reply.element);
    this.#log.element.parentElement.scrollIntoView({ block: "nearest" });
    try {
      await this.#awaitFirstLoad(signal);
      await relay(await this.server.send(this.#describe([...turns, question]), signal), reply);
      reply.end();
    } catch (error) {
      reply.end(signal.aborted ? { isStopped: true } : { failure: error.message });
    }
    this.#asking = null;
    this.#controls.end();
    if (reply.text || reply.isComplete) turns.push(question, turnOf(reply));
    else if (turns === this.#turns) this.#withdraw(question, asked, reply);
    this.#code.refresh();
  }

  /** Chat templates insist that the roles alternate, so a question with no answer cannot stay. */
  #withdraw(question, asked, reply) {
    const note = h("p.hint", {}, "Your message has no answer, so it is back in the box below.");
    this.#log.remove(asked);
    this.#log.append(note);
    this.#leftovers = [reply.element, note];
    this.#composer.giveBack(question);
  }

  #clear() {
    this.stop();
    this.#turns = [];
    this.#log.clear();
    this.#composer.focus();
    this.#code.refresh();
  }
}

const turnOf = (reply) => ({ role: "assistant", text: reply.text, files: [] });

async function relay(response, reply) {
  for await (const data of readEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(errorMessage(chunk));
    reply.add(chunk);
  }
  throw new Error("The connection was lost before the answer ended.");
}

function mediaWorkOf(files) {
  if (files.length !== 1) return "Reading the chat's files";
  return isClip(files[0]) ? "Reading the clip's frames" : "Reading the image";
}

/** Pictures go before the text and clips after it, as with `handrail run`. */
function messageOf({ role, text, files }, imageOptions, videoOptions) {
  if (!files.length) return { role, content: text };
  const part = (type, file, options) => ({
    type,
    [type]: {
      url: new Embedded(file, `data:${typeOf(file)};base64,`),
      ...options,
    },
  });
  const content = [
    ...files.filter((file) => !isClip(file)).map((file) => part("image_url", file, imageOptions)),
    ...(text ? [{ type: "text", text }] : []),
    ...files.filter(isClip).map((file) => part("video_url", file, videoOptions)),
  ];
  return { role, content };
}
