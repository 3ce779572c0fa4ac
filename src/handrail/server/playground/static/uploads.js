// The three ways to give a file: picking, dropping and pasting.

import { button, h } from "./dom.js";
import { mediaElement } from "./media.js";
import { readAhead } from "./storage.js";
import { sizeText } from "./units.js";

export function filePicker(selector, label, take, { multiple = false } = {}) {
  const input = h("input", { type: "file", hidden: true, multiple });
  input.onchange = () => {
    const files = [...input.files];
    input.value = ""; // so that the same file can be picked again
    if (files.length) take(files);
  };
  return {
    input,
    element: h(
      "span.picker",
      {},
      button(selector, label, () => input.click()),
      input,
    ),
  };
}

export function acceptFiles(zone, take) {
  const receive = (event, transfer) => {
    zone.classList.remove("dropping");
    if (!transfer.files.length) return;
    event.preventDefault();
    take([...transfer.files]);
  };
  zone.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) zone.classList.add("dropping");
  };
  zone.ondragleave = () => zone.classList.remove("dropping");
  zone.ondrop = (event) => receive(event, event.dataTransfer);
  // Office programs put a picture of copied text beside the text itself.
  zone.onpaste = (event) => {
    if (!event.clipboardData.types.includes("text/rtf")) receive(event, event.clipboardData);
  };
}

/** The code names each file, and every pasted picture is called image.png. */
export function withUnusedName(file, others) {
  let name = file.name;
  for (let count = 2; others.some((other) => other.name === name); count++) {
    name = file.name.replace(/(\.[^.]*)?$/, `-${count}$1`);
  }
  return name === file.name ? file : new File([file], name, { type: file.type });
}

export function fileChip(file, remove) {
  readAhead(file);
  const thumbnail = h("span.thumbnail");
  mediaElement(file, "", { controls: false }).then(
    (media) => media && thumbnail.append(media),
    () => {},
  );
  const remover = button(".quiet", "×", remove, { "aria-label": `Remove ${file.name}` });
  return h(
    "li.chip",
    {},
    thumbnail,
    h("span.name", {}, file.name),
    h("span.hint", {}, sizeText(file.size)),
    remover,
  );
}
