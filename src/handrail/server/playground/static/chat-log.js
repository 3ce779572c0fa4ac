// The scrolling list of a chat's turns. It keeps its end in view, unless the reader has scrolled back.

import { fill, h } from "./dom.js";

const NEAR_END_PX = 48;

export class ChatLog {
  element = h("div.log", { role: "log", "aria-label": "Conversation", tabIndex: 0 });
  #isFollowing = true;
  #lastTop = 0;
  // Text is not all that moves the end: so do a picture that loads, a new width and a taller composer.
  #sizes = new ResizeObserver(() => this.#follow());

  constructor() {
    this.#sizes.observe(this.element);
    this.element.onscroll = () => {
      const { scrollHeight, scrollTop, clientHeight } = this.element;
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#isFollowing = true;
      else if (scrollTop < this.#lastTop) this.#isFollowing = false;
      this.#lastTop = scrollTop;
    };
  }

  append(...turns) {
    this.element.append(...turns);
    for (const turn of turns) this.#sizes.observe(turn);
    this.#isFollowing = true;
    this.#follow();
  }

  remove(...turns) {
    for (const turn of turns) {
      this.#sizes.unobserve(turn);
      fill(turn);
      turn.remove();
    }
  }

  clear() {
    this.remove(...this.element.children);
  }

  #follow() {
    if (!this.#isFollowing) return;
    this.element.scrollTop = this.element.scrollHeight;
    this.#lastTop = this.element.scrollTop;
  }
}
