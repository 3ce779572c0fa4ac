// A chat's questions and replies on the page, with the speed of each reply as the browser saw it.

import { fill, h, PAINT_MS } from "./dom.js";
import { mediaElement } from "./media.js";
import { lossText } from "./storage.js";
import { countText, durationText } from "./units.js";

export function questionElement({ text, files, lost = [] }) {
  const figures = files.map((file) => {
    const figure = h("figure", {}, h("figcaption.hint", {}, file.name));
    mediaElement(file, file.name).then(
      (media) => media && figure.prepend(media),
      () => {},
    );
    return figure;
  });
  const media = figures.length && h("div.attached", {}, figures);
  const loss = lost.length && h("p.hint", {}, `${lossText(lost)} The model no longer gets it.`);
  return h("article.question", { "aria-label": "You" }, media, loss, text && h("p.text", {}, text));
}

/** A reply from before a reload. */
export const earlierReplyElement = ({ text }) =>
  h("article.reply", { "aria-label": "Model" }, h("p.text", {}, text));

export class Reply {
  text = "";
  #began = performance.now();
  #firstAt = null;
  #lastAt = null;
  #pieces = 0; // a piece is one token, or the few that make up a character
  #reasoning = "";
  #paintTimer = null;
  #usage = null;
  #finishReason = null;
  #answer = h("p.text");
  #thought = h("p.text");
  #thinking = h(
    "details.thinking",
    { hidden: true, open: true },
    h("summary", {}, "Thinking"),
    this.#thought,
  );
  #figures = h("p.figures");

  constructor(waiting, adapter) {
    this.waiting = waiting;
    this.adapter = adapter;
    const parts = [waiting.element, this.#thinking, this.#answer, this.#figures];
    this.element = h("article.reply", { "aria-label": "Model" }, parts);
  }

  /** Whether the model ended it. One that thinks may reach the token limit before its answer begins. */
  get isComplete() {
    return this.#finishReason === "stop";
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const { content, reasoning_content: reasoning } = choice.delta ?? { content: choice.text };
    // The stream opens with an empty piece, before the model has read the prompt.
    if (!content && !reasoning && !choice.finish_reason) return;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.#finishReason = choice.finish_reason ?? null;
    this.#pieces += Boolean(content || reasoning);
    this.text += content ?? "";
    this.#reasoning += reasoning ?? "";
    this.element.ariaBusy = true; // or a screen reader would read every piece
    this.#paintTimer ??= setTimeout(() => this.#paint(), PAINT_MS);
  }

  end({ isStopped, failure } = {}) {
    this.element.ariaBusy = false;
    this.#paint(
      isStopped ? "Stopped" : this.#finishReason === "length" && "Reached the token limit",
      failure,
    );
  }

  #paint(remark, failure) {
    clearTimeout(this.#paintTimer);
    this.#paintTimer = null;
    this.waiting.stop();
    // Appending, unlike replacing, leaves the reader's selection alone.
    for (const [element, text] of [
      [this.#answer, this.text],
      [this.#thought, this.#reasoning],
    ]) {
      const news = text.slice(element.textContent.length);
      if (news) element.append(news);
    }
    this.#thinking.hidden = !this.#reasoning;
    this.#showFigures(remark);
    if (failure) this.element.append(h("p.error", { role: "alert" }, failure));
  }

  #showFigures(remark) {
    const tokens = this.#usage?.completion_tokens ?? this.#pieces;
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    const figure = (value, unit) => h("span", {}, h("b", {}, value), ` ${unit}`);
    fill(
      this.#figures,
      this.#firstAt && figure(durationText(this.#firstAt - this.#began), "to first token"),
      tokens > 1 && seconds > 0 && figure(((tokens - 1) / seconds).toFixed(1), "tokens/s"),
      this.#usage && h("span", {}, `${countText(this.#usage.prompt_tokens, "token")} in, ${tokens} out`),
      this.adapter && h("span", {}, `Adapter ${this.adapter}`),
      remark && h("span", {}, remark),
    );
  }
}
