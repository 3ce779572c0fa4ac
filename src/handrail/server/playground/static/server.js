// Every call to the server. The root is found from this file's own address, so a proxy may add a prefix.

import { findUndecodable } from "./media.js";
import { bodyBytes, encode, filesOf } from "./request.js";
import { sizeText } from "./units.js";

const ROOT = new URL("..", import.meta.url);
const STATE_TIMEOUT_MS = 10000;
const REFUSALS = [400, 415, 422];

/** The text of an error body in any of the protocols, or undefined if it is not one. */
export function errorMessage(body) {
  const message = body?.error?.message ?? body?.error;
  return typeof message === "string" ? message : undefined;
}

export class Server {
  #maxBodyBytes = Infinity;

  constructor(key, takeState) {
    this.key = key;
    this.takeState = takeState;
  }

  urlOf(path) {
    return ROOT.href + path;
  }

  async refresh() {
    const response = await this.#call("ui/state", () => ({ signal: AbortSignal.timeout(STATE_TIMEOUT_MS) }));
    const state = await response.json();
    this.#maxBodyBytes = state.max_body_bytes;
    this.takeState(state);
  }

  /** A browser that is refused in mid-upload may report only a broken connection, hence the check. */
  async send(request, signal) {
    const size = bodyBytes(request);
    if (size > this.#maxBodyBytes) {
      const limit = sizeText(this.#maxBodyBytes);
      throw new Error(`The request has ${sizeText(size)}, and the server takes ${limit} (--max-body-size).`);
    }
    const { body, headers } = await encode(request);
    const init = { method: "POST", headers: { ...headers, Prefer: "exception-type" }, body, signal };
    try {
      return await this.#call(request.path, () => init);
    } catch (error) {
      // The server has no names for the files in a JSON body, and a handler's own decoder has none at all.
      const names = REFUSALS.includes(error.status) ? await findUndecodable(filesOf(request)) : [];
      if (names.length) error.message += `\nThis browser cannot read ${names.join(" or ")}.`;
      throw error;
    }
  }

  /** On a 401 it asks for the key and tries again, with fresh options. */
  async #call(path, makeOptions) {
    for (;;) {
      const [init, key] = [makeOptions(), this.key.value];
      const headers = { ...init.headers, ...(key && { Authorization: `Bearer ${key}` }) };
      const response = await fetch(this.urlOf(path), { ...init, headers }).catch(() => {
        throw new Error("The server cannot be reached.");
      });
      if (response.ok) return response;
      const body = await response.json().catch(() => null);
      const message = errorMessage(body) ?? "The answer gives no reason.";
      const { status } = response;
      if (status !== 401) throw Object.assign(new Error(`${message} (HTTP ${status})`), { status });
      if (key === this.key.value) await this.key.ask(key ? message : "");
    }
  }
}

/** The data of each server-sent event. This server gives each one a single line. */
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => {
      throw new Error("The connection was lost before the answer ended.");
    });
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield line.slice("data: ".length);
  }
}
