// Shows what came back: JSON with the pictures inside it, a stream of events, or a file.

import { highlight, shorten } from "./code.js";
import { h, PAINT_MS, setText } from "./dom.js";
import { formatJson, Numeral, parseJson, spellJson } from "./json.js";
import { decodeImage, downloadLink, mediaElement, pictureFigure } from "./media.js";
import { readEvents } from "./server.js";
import { countText, sizeText } from "./units.js";

const MAX_PICTURES = 64;
const MAX_EVENTS = 200;
const MAX_PASSAGES = 16;
const NEAR_END_PX = 24;

export const codeBlock = (label, ...children) =>
  h("pre.code", { tabIndex: 0, role: "group", "aria-label": label }, ...children);

const textBlock = (...children) => h("p.text", { tabIndex: 0 }, ...children);

/** A picture in base64, or a Blob, goes to `gallery` and leaves a note in the text. */
export async function describeValue(value, gallery) {
  const blobs = [];
  const text = formatJson(value, (leaf) => {
    const blob = typeof leaf === "string" ? decodeImage(leaf) : leaf instanceof Blob && leaf;
    if (!blob) return spellJson(leaf);
    blobs.push(blob);
    return `‹${blob.type || "bytes"}, ${sizeText(blob.size)}›`;
  });
  for (const blob of blobs.slice(0, MAX_PICTURES - gallery.childElementCount)) {
    const number = gallery.childElementCount + 1;
    const image = await mediaElement(blob, `Image ${number} of the answer`);
    const name = `answer-${number}`;
    gallery.append(
      image
        ? await pictureFigure(blob, image, name)
        : downloadLink(blob, `${name}.bin`, `Save ${sizeText(blob.size)}`),
    );
  }
  return text;
}

function* stringsWithBreaks(value, path) {
  if (typeof value === "string" && value.trim().includes("\n")) yield [path, value];
  if (!(value instanceof Map || Array.isArray(value))) return;
  for (const [key, one] of value.entries()) {
    if (one instanceof Numeral) continue;
    yield* stringsWithBreaks(one, value instanceof Map ? `${path}${path && "."}${key}` : `${path}[${key}]`);
  }
}

/** Each string that has line breaks, which JSON shows only as escapes, under its place in the value. */
export function passagesOf(value) {
  const passages = [];
  for (const [path, text] of stringsWithBreaks(value, "")) {
    if (decodeImage(text)) continue; // base64 may be wrapped
    passages.push(h("div.passage", {}, path && h("p.hint.code", {}, path), textBlock(shorten(text))));
    if (passages.length === MAX_PASSAGES) break;
  }
  return passages;
}

export function saveLink(blob, name) {
  const label = `Save ${name} (${sizeText(blob.size)})`;
  return h("p.hint", {}, downloadLink(blob, name, label));
}

/** `present`, if any, makes an element of the value. The JSON is then folded away below it. */
export async function showJson(response, element, present) {
  const [blob, gallery] = [await response.blob(), h("div.gallery")];
  const value = parseJson(await blob.text());
  const json = codeBlock("JSON", highlight(await describeValue(value, gallery)));
  const parts = present
    ? [await present(value), h("details", {}, h("summary.hint", {}, "The answer as JSON"), json)]
    : [gallery, ...passagesOf(value), json];
  element.append(...parts, saveLink(blob, "answer.json"));
}

export async function showFile(response, element) {
  const blob = await response.blob();
  const media = await mediaElement(blob, "The answer");
  const extension = (media && /\/(?:x-)?(\w+)$/.exec(blob.type)?.[1]) || "bin";
  const isPicture = media instanceof HTMLImageElement;
  element.append(
    h("div.gallery", {}, isPicture ? await pictureFigure(blob, media, "answer") : media),
    h("p.hint", {}, blob.type),
    isPicture ? "" : saveLink(blob, `answer.${extension}`),
  );
}

/** The text of an event that is a piece of a reply, in the shapes that TGI and Triton made usual. */
function pieceOf(event) {
  const piece =
    event instanceof Map ? (event.get("token")?.get?.("text") ?? event.get("text_output")) : event;
  return typeof piece === "string" && !decodeImage(piece) ? piece : "";
}

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PX;

export async function showEvents(response, element) {
  const [joined, gallery, events, tally] = [textBlock(), h("div.gallery"), codeBlock("Events"), h("p.hint")];
  element.append(joined, gallery, events, tally);
  const [pieces, lines] = [[], []]; // not yet on the page
  let count = 0;
  let failure = null;
  const paint = () => {
    if (!lines.length) return;
    const followed = [joined, events].filter(isAtEnd); // unless the reader has scrolled back
    const text = pieces.splice(0).join("");
    if (text) joined.append(text);
    for (const line of lines.splice(0).slice(-MAX_EVENTS)) events.append(h("div", {}, highlight(line)));
    while (events.childElementCount > MAX_EVENTS) events.firstChild.remove();
    for (const box of followed) box.scrollTop = box.scrollHeight;
    const remark = count > MAX_EVENTS ? `; the last ${MAX_EVENTS} are shown` : "";
    setText(tally, countText(count, "event") + remark);
  };
  const timer = setInterval(paint, PAINT_MS);
  try {
    for await (const data of readEvents(response)) {
      const event = parseJson(data);
      failure = event instanceof Map && event.size === 1 ? (event.get("error") ?? failure) : failure;
      const line = await describeValue(event, gallery);
      lines.push(line);
      pieces.push(pieceOf(event));
      count++;
    }
  } finally {
    clearInterval(timer);
    paint();
  }
  if (!count) setText(tally, "The stream ended with no events.");
  if (typeof failure === "string") throw new Error(failure);
}
