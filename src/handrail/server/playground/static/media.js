// Shows pictures, sound and video. A picture's type is read from its bytes and is always a raster format,
// since SVG or HTML at a blob: URL would belong to this page's origin.

import { button, fill, h } from "./dom.js";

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

// Of any other format, that a browser cannot read a file says nothing.
const COMMON_TYPE = /^(image\/(png|jpeg|gif|webp|bmp|avif)|video\/(mp4|webm)|audio\/(mpeg|ogg|wav|flac))$/;
const DECODE_TIMEOUT_MS = 2000;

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

async function rasterTypeOf(blob) {
  return rasterType(String.fromCharCode(...new Uint8Array(await blob.slice(0, HEAD_BYTES).arrayBuffer())));
}

/** An element that shows or plays the file, or null. */
export async function mediaElement(blob, description, { controls = true } = {}) {
  const type = await rasterTypeOf(blob);
  if (type) return h("img", { src: urlOf(blob, type), alt: description });
  const tag = PLAYABLE.exec(blob.type)?.[1];
  return tag ? h(tag, { src: urlOf(blob, blob.type), controls, "aria-label": description }) : null;
}

/** An answer's picture, which a click enlarges, with a link that saves it as what it is. */
export async function pictureFigure(blob, image, name) {
  const enlarge = () => {
    const large = h("img", { src: image.src, alt: image.alt });
    const dialog = h("dialog.picture", { "aria-label": image.alt }, large, button("", "Close"));
    dialog.onclick = () => dialog.close();
    dialog.onclose = () => dialog.remove();
    document.body.append(dialog);
    dialog.showModal();
  };
  const extension = (await rasterTypeOf(blob)).split("/")[1];
  const save = downloadLink(blob, `${name}.${extension}`, `Save as ${extension.toUpperCase()}`);
  const opener = button(".enlarge", image, enlarge, { title: "Enlarge" });
  return h("figure", {}, opener, h("figcaption.hint", {}, save));
}

/** The names of the files that claim a common format, and that the browser cannot decode. */
export async function findUndecodable(files) {
  const decodes = (file) =>
    new Promise((resolve) => {
      const element = h(file.type.startsWith("image/") ? "img" : "video", { preload: "metadata" });
      const holder = h("div", {}, element);
      const end = (result) => (resolve(result), fill(holder));
      element.src = urlOf(file, file.type);
      element.onerror = () => end(false);
      element.onloadedmetadata = () => end(true);
      // A picture that is cut short loads, and fails only this.
      element.onload = () => createImageBitmap(file).then(() => end(true), element.onerror);
      setTimeout(() => end(true), DECODE_TIMEOUT_MS);
    });
  const common = files.filter((file) => COMMON_TYPE.test(file.type));
  const results = await Promise.all(common.map(decodes));
  return common.filter((_, index) => !results[index]).map((file) => file.name);
}

export function downloadLink(blob, name, label) {
  return h("a", { href: urlOf(blob, "application/octet-stream"), download: name }, label);
}
