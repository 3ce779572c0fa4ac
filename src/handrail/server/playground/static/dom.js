// Builds elements. Every string becomes a text node, so nothing that a model says can be markup.

export const PAINT_MS = 80; // a layout for each token would take cores from a model on the same machine

/** Whether an input method owns this key. Safari says so only by its code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** `h("p.hint", { hidden: true }, "text")`. A child that is null or false is left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(properties)) {
    if (name === "role" || name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Replaces an element's children, and frees the files that the old ones showed. */
export function fill(element, ...children) {
  for (const holder of element.querySelectorAll("[src^='blob:'], [href^='blob:']")) {
    URL.revokeObjectURL(holder.src || holder.href);
  }
  element.replaceChildren(...children.flat().filter(Boolean));
}

/** Leaves the same text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Shows an element with this text, or hides it if there is none. */
export function notify(element, text) {
  setText(element, text);
  element.hidden = !text;
}

export function field(label, control) {
  return h("label.field", {}, h("span", {}, label), control);
}

export function checkbox(label, checked = false) {
  const input = h("input", { type: "checkbox", checked });
  return { input, element: h("label.check", {}, input, label) };
}

export function button(selector, label, onclick, properties = {}) {
  return h(`button${selector}`, { type: "button", onclick, ...properties }, label);
}

export function options(labelsByValue) {
  return [...labelsByValue].map(([value, label]) => h("option", { value }, label));
}

/** Buttons of which one is pressed. Its label is `value`. */
export function switcher(name, labels, onchange) {
  const buttons = labels.map((label) => button("", label, () => (choose(label), onchange())));
  const element = h("div.switcher", { role: "group", "aria-label": name }, buttons);
  const result = { element, choose, value: null };
  function choose(label) {
    result.value = label;
    for (const one of buttons) one.setAttribute("aria-pressed", one.textContent === label);
  }
  choose(labels[0]);
  return result;
}

export function panel(title, tools, ...children) {
  const head = h("div.panel-head", {}, h("h2", {}, title), tools);
  return h("section.panel", { "aria-label": title }, head, ...children);
}
