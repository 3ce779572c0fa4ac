// The view of a checkpoint that generates: a chat over OpenAI's routes.
// One with no chat template continues each message instead, with no history.

import { ChatLog } from "./chat-log.js";
import { ChatSettings } from "./chat-settings.js";
import { CodePanel } from "./code.js";
import { Composer, isClip } from "./composer.js";
import { button, h, panel } from "./dom.js";
import { Embedded } from "./request.js";
import { errorMessage, readEvents } from "./server.js";
import { questionElement, Reply } from "./turns.js";
import { acceptFiles } from "./uploads.js";
import { startWaiting } from "./waiting.js";

const FIRST_EXAMPLE = { role: "user", text: "Hello!", files: [] };

const hasTemplate = (model) => model.details.chat !== "no template";

export class ChatView {
  #turns = []; // of { role, text, files }
  #stopper = null;
  #log = new ChatLog();
  #settings = new ChatSettings();
  #composer = new Composer({
    send: () => this.#send(),
    stop: () => this.#stopper.abort(),
    changed: () => this.#code.refresh(),
    earlierFiles: () => this.#turns.flatMap((turn) => turn.files),
  });
  #code;

  constructor(server, model) {
    this.server = server;
    this.model = model;
    this.#code = new CodePanel(server, () => this.#describe());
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

  /** The request that the draft would make. With no draft, the last one. */
  #describe() {
    const draft = this.#composer.draft();
    const asked = this.#turns.slice(0, this.#turns.findLastIndex((turn) => turn.role === "user") + 1);
    const turns = draft ? [...this.#turns, draft] : asked;
    const { model, system, image, video, sampling } = this.#settings.read();
    const messages = (turns.length ? turns : [FIRST_EXAMPLE]).map((turn) => messageOf(turn, image, video));
    if (system) messages.unshift({ role: "system", content: system });
    const isChat = hasTemplate(this.model);
    const input = isChat ? { messages } : { prompt: messages.at(-1).content };
    return {
      path: isChat ? "v1/chat/completions" : "v1/completions",
      json: { model, ...input, ...sampling, stream: true, stream_options: { include_usage: true } },
      expects: "events",
    };
  }

  async #send() {
    const [question, turns] = [this.#composer.draft(), this.#turns];
    if (!question || this.#stopper || !this.#settings.element.reportValidity()) return;
    const request = this.#describe();
    const stopper = (this.#stopper = new AbortController());
    const waiting = startWaiting(() => this.model, workOf(question));
    const reply = new Reply(waiting, request.json.model === this.model.name ? "" : request.json.model);
    turns.push(question);
    this.#composer.begin();
    this.#log.append(questionElement(question), reply.element);
    try {
      await relay(await this.server.send(request, stopper.signal), reply);
      reply.end();
    } catch (error) {
      reply.end(stopper.signal.aborted ? { isStopped: true } : { failure: error.message });
    }
    // Chat templates insist that the roles alternate, so a question with no answer leaves the history.
    const isAnswered = Boolean(reply.text) || reply.isComplete;
    if (isAnswered) turns.push({ role: "assistant", text: reply.text, files: [] });
    else turns.pop();
    this.#stopper = null;
    this.#composer.end(isAnswered || turns !== this.#turns ? null : question);
  }

  #clear() {
    this.#stopper?.abort();
    this.#turns = [];
    this.#log.clear();
    this.#composer.focus();
    this.#code.refresh();
  }
}

async function relay(response, reply) {
  for await (const data of readEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(errorMessage(chunk));
    reply.add(chunk);
  }
  throw new Error("The connection was lost before the answer ended.");
}

function workOf({ files }) {
  if (!files.length) return "Reading the prompt";
  if (files.length > 1) return `Reading ${files.length} files`;
  return isClip(files[0]) ? "Reading the clip's frames" : "Reading the image";
}

/** Pictures go before the text and clips after it, as with `handrail run`. */
function messageOf({ role, text, files }, imageOptions, videoOptions) {
  if (!files.length) return { role, content: text };
  const part = (type, file, options) => ({
    type,
    [type]: {
      url: new Embedded(file, `data:${file.type || "application/octet-stream"};base64,`),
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
