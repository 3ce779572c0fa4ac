// Shows pictures, sound and video. A picture's type is read from its bytes and is always a raster format,
// since SVG or HTML at a blob: URL would belong to this page's origin.

import { h } from "./dom.js";

const HEAD_BYTES = 18;
const RASTER_SIGNATURES = [
  [/^\x89PNG\r\n/, "image/png"],
  [/^\xff\xd8\xff/, "image/jpeg"],
  [/^GIF8[79]a/, "image/gif"],
  [/^RIFF.{4}WEBP/s, "image/webp"],
  [/^BM.{4}\0\0\0\0/s, "image/bmp"],
  [/^.{4}ftypavi[fs]/s, "image/avif"],
];
const PLAYABLE = /^(audio|video)\/[a-z0-9.-]+$/;

const rasterType = (head) => RASTER_SIGNATURES.find(([signature]) => signature.test(head))?.[1];
const urlOf = (blob, type) => URL.createObjectURL(new Blob([blob], { type }));

/** The picture that a string holds as base64 or as a data URL, or null. */
export function decodeImage(text) {
  const base64 = text.replace(/^data:[^,]{0,100};base64,/, "");
  try {
    const type = rasterType(atob(base64.slice(0, (HEAD_BYTES / 3) * 4)));
    return type ? new Blob([Uint8Array.from(atob(base64), (one) => one.charCodeAt(0))], { type }) : null;
  } catch {
    return null; // not base64
  }
}

/** An element that shows or plays the file, or null. */
export async function mediaElement(blob, description, { controls = true } = {}) {
  const head = new Uint8Array(await blob.slice(0, HEAD_BYTES).arrayBuffer());
  const type = rasterType(String.fromCharCode(...head));
  if (type) return h("img", { src: urlOf(blob, type), alt: description });
  const tag = PLAYABLE.exec(blob.type)?.[1];
  return tag ? h(tag, { src: urlOf(blob, blob.type), controls, "aria-label": description }) : null;
}

export function downloadLink(blob, name, label) {
  return h("a", { href: urlOf(blob, "application/octet-stream"), download: name }, label);
}
