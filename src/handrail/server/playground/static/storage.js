// What a tab keeps over a reload: its chats and forms, in sessionStorage, which ends with the tab.
// Where room is short, text comes before files, and the model that was shown last before the others.

import { readBase64 } from "./request.js";

const NAME = `handrail-views-1 ${location.pathname}`; // one origin may proxy several servers
const MAX_CHARACTERS = 2 * 2 ** 20; // under half of what browsers allow, which leaves room for the key
const MAX_FILE_BYTES = 2 ** 20;
const MAX_VIEWS = 16;

const encodedFiles = new WeakMap(); // a page that is being left cannot wait for a read

/** A browser may forbid storage, or have no room in it. */
export function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

/** Only a file that has been given to this can be kept. */
export async function readAhead(file) {
  if (file.size > MAX_FILE_BYTES || encodedFiles.has(file)) return;
  encodedFiles.set(file, await readBase64(file).catch(() => undefined));
}

/** In a snapshot, a file that was not kept comes back as its name. */
export const keptFiles = (files) => files.filter((file) => file instanceof File);
export const lostNames = (files) => files.filter((file) => typeof file === "string");
export const lossText = (names) => (names.length ? `Not kept over the reload: ${names.join(", ")}.` : "");

/** Each `{ model, snapshot }`, the last shown last. */
export function loadSnapshots() {
  const revive = (_, value) => {
    if (value?.fileName === undefined) return value;
    if (value.base64 === undefined) return value.fileName;
    const bytes = Uint8Array.from(atob(value.base64), (one) => one.charCodeAt(0));
    const file = new File([bytes], value.fileName, { type: value.type });
    encodedFiles.set(file, value.base64);
    return file;
  };
  const read = (storage) => JSON.parse(storage.getItem(NAME), revive).reverse();
  return withStorage((storage) => read(storage).filter((page) => page.model.name)) ?? [];
}

export function saveSnapshots(pages) {
  // An older state would be taken for the present one.
  withStorage((storage) => storage.removeItem(NAME));
  for (let room = MAX_CHARACTERS; pages.length && room >= 1024; room /= 2) {
    const text = pack(pages.slice(-MAX_VIEWS).reverse(), room);
    if (withStorage((storage) => (storage.setItem(NAME, text), true))) return;
  }
}

function pack(pages, room) {
  const fitting = [];
  for (const whole of pages) {
    const page = shorten(whole, room);
    if (!page) continue;
    fitting.push(page);
    room -= spell(page, 0).length + 1;
  }
  return spell(fitting, room);
}

/** A chat gives up its oldest turns, in pairs. Null if that is not enough. */
function shorten(page, room) {
  while (spell(page, 0).length + 2 > room) {
    const { turns = [] } = page.snapshot;
    if (!turns.length) return null;
    const later = turns.slice(2 * Math.ceil(turns.length / 8));
    page = { ...page, snapshot: { ...page.snapshot, turns: later, isShortened: true } };
  }
  return page;
}

function spell(value, roomForFiles) {
  return JSON.stringify(value, (_, one) => {
    if (!(one instanceof File)) return one;
    const whole = { type: one.type, base64: encodedFiles.get(one) };
    const size = (whole.base64?.length ?? Infinity) + one.type.length + '"type":"","base64":"",'.length;
    if (size > roomForFiles) return { fileName: one.name };
    roomForFiles -= size;
    return { fileName: one.name, ...whole };
  });
}

/** The controls of a form, each under its group and label, which outlast a change in their order. */
function controlsOf(form) {
  return [...form.querySelectorAll("input:not([type=file]), select, textarea")].map((control) => {
    const group = control.closest("fieldset")?.querySelector("legend").textContent ?? "";
    const label = control.closest("label");
    return [`${group}|${control.ariaLabel ?? (label.querySelector("span") ?? label).textContent}`, control];
  });
}

const stateName = (control) => (control.type === "checkbox" ? "checked" : "value");

export const readControls = (form) => controlsOf(form).map(([key, one]) => [key, one[stateName(one)]]);

export function writeControls(form, pairs) {
  const values = new Map(pairs);
  for (const [key, control] of controlsOf(form)) {
    if (values.has(key)) control[stateName(control)] = values.get(key);
  }
}
