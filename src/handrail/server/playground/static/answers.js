// Shows what came back: JSON with the pictures inside it, a stream of events, or a file.

import { highlight } from "./code.js";
import { h, PAINT_MS, setText } from "./dom.js";
import { formatJson, parseJson, spellJson } from "./json.js";
import { decodeImage, downloadLink, mediaElement } from "./media.js";
import { readEvents } from "./server.js";
import { countText, sizeText } from "./units.js";

const MAX_PICTURES = 64;
const MAX_EVENTS = 200;

export const codeBlock = (label, ...children) =>
  h("pre.code", { tabIndex: 0, role: "group", "aria-label": label }, ...children);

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
    const media = await mediaElement(blob, `Image ${number} of the answer`);
    gallery.append(media ?? downloadLink(blob, `answer-${number}.bin`, `Save ${sizeText(blob.size)}`));
  }
  return text;
}

export const saveLink = (blob, name) =>
  h("p.hint", {}, downloadLink(blob, name, `Save (${sizeText(blob.size)})`));

export async function showJson(response, element) {
  const [blob, gallery] = [await response.blob(), h("div.gallery")];
  const text = await describeValue(parseJson(await blob.text()), gallery);
  element.append(gallery, codeBlock("JSON", highlight(text)), saveLink(blob, "answer.json"));
}

export async function showFile(response, element) {
  const blob = await response.blob();
  const media = await mediaElement(blob, "The answer");
  const extension = (media && /\/(?:x-)?(\w+)$/.exec(blob.type)?.[1]) || "bin";
  element.append(
    h("div.gallery", {}, media),
    h("p.hint", {}, blob.type),
    saveLink(blob, `answer.${extension}`),
  );
}

/** The text of an event that is a piece of a reply, in the shapes that TGI and Triton made usual. */
function pieceOf(event) {
  const piece =
    event instanceof Map ? (event.get("token")?.get?.("text") ?? event.get("text_output")) : event;
  return typeof piece === "string" && !decodeImage(piece) ? piece : "";
}

export async function showEvents(response, element) {
  const [joined, gallery, events, tally] = [h("p.text"), h("div.gallery"), codeBlock("Events"), h("p.hint")];
  element.append(joined, gallery, events, tally);
  const [pieces, lines] = [[], []]; // not yet on the page
  let count = 0;
  let failure = null;
  const paint = () => {
    if (!lines.length) return;
    const text = pieces.splice(0).join("");
    if (text) joined.append(text);
    for (const line of lines.splice(0).slice(-MAX_EVENTS)) events.append(h("div", {}, highlight(line)));
    while (events.childElementCount > MAX_EVENTS) events.firstChild.remove();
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
