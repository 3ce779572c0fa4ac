// From the values that a user typed to a tensor's shape and elements. The server checks types and ranges.

import { Numeral } from "./json.js";

const ANY_SIZE = -1;
const MAX_REPEATS = 2 ** 20;

const product = (sizes) => sizes.reduce((total, size) => total * size, 1);

export const shapeText = (shape) => `[${shape.join(", ")}]`;

export function parseShape(text) {
  const sizes = text.split(/[\s,x×[\]]+/).filter(Boolean);
  if (!sizes.every((size) => /^\d{1,15}$/.test(size)))
    throw new Error("A shape is whole numbers, as in 1, 3.");
  return sizes.length ? sizes.map(Number) : null;
}

function nestingOf(value) {
  if (!Array.isArray(value)) return [];
  const inner = nestingOf(value[0]);
  if (value.some((one) => String(nestingOf(one)) !== String(inner))) throw new Error("The lists are uneven.");
  return [value.length, ...inner];
}

/** Nested lists state their own shape. A flat one fills the last free size, and other free sizes are 1. */
function inferShape(pattern, nesting) {
  if (nesting.length > 1) return [...Array(Math.max(0, pattern.length - nesting.length)).fill(1), ...nesting];
  const shape = pattern.map((size) => (size === ANY_SIZE ? 1 : size));
  const free = pattern.lastIndexOf(ANY_SIZE);
  if (nesting.length && free >= 0) shape[free] = Math.ceil(nesting[0] / (product(shape) || 1));
  return shape;
}

/** A value that is not a list is repeated to fill the shape. */
export function arrange(value, pattern, statedShape) {
  const shape = statedShape ?? inferShape(pattern, nestingOf(value));
  const count = product(shape);
  if (!Array.isArray(value) && count > MAX_REPEATS) {
    throw new Error(`One value can fill up to ${MAX_REPEATS.toLocaleString("en")} elements.`);
  }
  const elements = Array.isArray(value) ? value.flat(Infinity) : Array(count).fill(value);
  if (elements.length !== count) {
    throw new Error(`The shape ${shapeText(shape)} needs ${count} values, not ${elements.length}.`);
  }
  return { shape, elements };
}

export function nest(elements, shape) {
  if (shape.length < 2 || !elements.length) return elements;
  const step = elements.length / shape[0];
  return Array.from({ length: shape[0] }, (_, row) =>
    nest(elements.slice(row * step, (row + 1) * step), shape.slice(1)),
  );
}

/** What the form starts with. */
export function sampleValues({ datatype, shape }) {
  if (datatype === "BOOL") return "false";
  const count = product(shape.filter((size) => size !== ANY_SIZE));
  const length = count === 1 && shape.length > 1 && shape.at(-1) === ANY_SIZE ? 3 : count;
  const spell = (number) => new Numeral(datatype.includes("INT") ? String(number) : number.toFixed(1));
  return length > 1 && length <= 16
    ? shapeText(Array.from({ length }, (_, index) => spell(index + 1)))
    : `${spell(1)}`;
}
