// JSON that keeps what the browser's own would lose: 64-bit integers, 1.0, NaN and the order of keys.
// An object is read as a Map and a number as a Numeral. Plain objects and numbers can be written too.

const LINE_WIDTH = 56;
const TOKEN =
  /[ \t\r\n]*("[^"\\]*(?:\\.[^"\\]*)*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|-?\w+|[^ \t\r\n]|$)/y;
const NUMBER = /^(?:-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|-?Infinity|NaN)$/;
// A terminal takes some of these for keys: a pasted DEL would rub out a quote. Others reorder a line.
export const UNSEEN = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

export class Numeral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

class Reader {
  constructor(text) {
    this.text = text;
    this.end = 0;
    this.advance();
  }

  /** Returns the token that it leaves. The last one is "". */
  advance() {
    const left = this.token;
    TOKEN.lastIndex = this.end;
    this.token = TOKEN.exec(this.text)[1];
    this.end = TOKEN.lastIndex;
    return left;
  }

  fail(expected) {
    const lines = this.text.slice(0, this.end - this.token.length).split("\n");
    const place = `line ${lines.length}, column ${lines.at(-1).length + 1}`;
    throw new Error(`This is not JSON: expected ${expected} at ${place}.`);
  }

  value() {
    if (this.token === "[") return this.items("]", () => this.value());
    if (this.token === "{") return new Map(this.items("}", () => this.member()));
    if (NUMBER.test(this.token)) return new Numeral(this.advance());
    return this.scalar("a value");
  }

  scalar(expected) {
    let value;
    try {
      value = JSON.parse(this.token);
    } catch {
      this.fail(expected);
    }
    this.advance();
    return value;
  }

  member() {
    if (!this.token.startsWith('"')) this.fail("a key in double quotes");
    const key = this.scalar("a key in double quotes");
    if (this.token !== ":") this.fail("a colon");
    this.advance();
    return [key, this.value()];
  }

  items(closing, readItem) {
    const items = [];
    this.advance();
    while (this.token !== closing) {
      if (items.length && this.token !== ",") this.fail(`a comma or ${closing}`);
      if (items.length) this.advance();
      items.push(readItem());
    }
    this.advance();
    return items;
  }
}

export function parseJson(text) {
  const reader = new Reader(text);
  const value = reader.value();
  if (reader.token) reader.fail("the end");
  return value;
}

function entriesOf(value) {
  if (value instanceof Map) return [...value];
  return value?.constructor === Object ? Object.entries(value).filter(([, one]) => one !== undefined) : null;
}

export function spellJson(leaf) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return leaf instanceof Numeral ? leaf.text : JSON.stringify(leaf).replace(UNSEEN, escape);
}

/** Indented text, in which `spell` writes all but lists and objects. A list of numbers takes one line. */
export function formatJson(value, spell = spellJson, step = "  ", indent = "") {
  const inner = (one) => formatJson(one, spell, step, indent + step);
  const entries = entriesOf(value);
  if (!entries && !Array.isArray(value)) return spell(value);
  const items = entries?.map(([key, one]) => `${spellJson(key)}: ${inner(one)}`) ?? value.map(inner);
  const [opening, closing] = entries ? "{}" : "[]";
  const line = items.join(", ");
  const isNumbers = !entries && value.every((one) => one instanceof Numeral || typeof one === "number");
  if (isNumbers || (indent.length + line.length <= LINE_WIDTH && !line.includes("\n"))) {
    return opening + line + closing;
  }
  return `${opening}\n${items.map((item) => indent + step + item).join(",\n")}\n${indent}${closing}`;
}

/** A copy of what `parseJson` gave, with `replace` applied to each string that is not a key. */
export function mapStrings(value, replace) {
  if (Array.isArray(value)) return value.map((one) => mapStrings(one, replace));
  if (value instanceof Map) return new Map([...value].map(([key, one]) => [key, mapStrings(one, replace)]));
  return typeof value === "string" ? replace(value) : value;
}
