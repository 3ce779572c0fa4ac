// The first tab of a pipeline that has plain fields for its task. See handler.js.

import { FileTab } from "./bodies.js";
import { checkbox, field, h, options } from "./dom.js";
import { mediaElement } from "./media.js";
import { countText } from "./units.js";

const MAX_ROWS = 200;
const SHOWN_VALUES = 3;
const SHOWN_ANSWERS = 3;
const STORY = "Ada moved to Paris, and she loves it there.";

const textBox = (value) => h("textarea", { rows: 3, value });
const fixed = (number) => (number === null ? "none" : Number(number).toFixed(3));
const dot = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);

function linesOf(box, noun) {
  const lines = box.value.split("\n").filter((line) => line.trim());
  if (!lines.length) throw new Error(`Write at least one ${noun}.`);
  return lines;
}

/** The first column is text, and the others are figures. */
function table(caption, headings, rows) {
  const rowOf = (tag, cells) => h("tr", {}, ...cells.map((cell) => h(tag, {}, String(cell))));
  const remark = rows.length > MAX_ROWS ? `; the first ${MAX_ROWS} are shown` : "";
  const body = h("tbody", {}, ...rows.slice(0, MAX_ROWS).map((row) => rowOf("td", row)));
  return h("table", {}, h("caption.hint", {}, caption + remark), h("thead", {}, rowOf("th", headings)), body);
}

class TextTab {
  files = [];
  take() {}
  restore() {}
}

class EmbeddingTab extends TextTab {
  #texts = textBox("A cat sleeps.\nA kitten naps.\nRates rose.");
  #dimensions = h("input", { type: "number", min: 1, placeholder: "all" });
  element = h(
    "div.stack",
    {},
    field("Texts, one a line", this.#texts),
    field("Dimensions", this.#dimensions),
  );

  describe() {
    const parameters = this.#dimensions.value ? { dimensions: this.#dimensions.valueAsNumber } : undefined;
    return { json: { inputs: linesOf(this.#texts, "text"), parameters } };
  }

  present(answer, { json }) {
    const vectors = answer.map((vector) => vector.map(Number));
    const [first] = vectors;
    const rows = vectors.map((vector, index) => [
      json.inputs[index],
      fixed(dot(first, vector) / Math.sqrt(dot(first, first) * dot(vector, vector))),
      vector.slice(0, SHOWN_VALUES).map(fixed).join(", "),
    ]);
    const caption = `${countText(vectors.length, "vector")} of ${countText(first.length, "dimension")}`;
    return table(caption, ["Text", "Cosine to the first", "First values"], rows);
  }
}

class RankingTab extends TextTab {
  #query = h("textarea", { rows: 1, value: "What is the capital of France?" });
  #texts = textBox("Rome is the capital of Italy.\nParis is the capital of France.\nRates rose.");
  element = h("div.stack", {}, field("Query", this.#query), field("Documents, one a line", this.#texts));

  describe() {
    return { json: { inputs: { query: this.#query.value, texts: linesOf(this.#texts, "document") } } };
  }

  present(answer, { json }) {
    const rows = answer.map((one) => {
      const index = Number(one.get("index"));
      return [json.inputs.texts[index], index, fixed(one.get("score"))];
    });
    return table(`${countText(rows.length, "document")}, best first`, ["Document", "Index", "Score"], rows);
  }
}

class QuestionTab extends TextTab {
  #question = h("textarea", { rows: 1, value: "Where does Ada live?" });
  #context = textBox(STORY);
  element = h("div.stack", {}, field("Question", this.#question), field("Context", this.#context));

  describe() {
    const inputs = { question: this.#question.value, context: this.#context.value };
    return { json: { inputs, parameters: { top_k: SHOWN_ANSWERS } } };
  }

  present(answer) {
    const rows = answer.map((one) => [one.get("answer"), one.get("start"), fixed(one.get("score"))]);
    return table(`${countText(rows.length, "answer")}, best first`, ["Answer", "Start", "Score"], rows);
  }
}

class SummaryTab extends TextTab {
  #text = textBox(STORY);
  element = field("Text to summarize", this.#text);

  describe() {
    return { json: { inputs: this.#text.value } };
  }

  present([answer]) {
    return h("p.text", {}, answer.get("summary_text").trim() || "The summary is empty.");
  }
}

class TranslationTab extends TextTab {
  #text = textBox(STORY);
  #source = h("input", { placeholder: "default", spellcheck: false });
  #target = h("input", { placeholder: "default", spellcheck: false });
  element = h(
    "div.stack",
    {},
    field("Text to translate", this.#text),
    h("div.row.baseline", {}, field("From language", this.#source), field("To language", this.#target)),
  );

  describe() {
    const [src_lang, tgt_lang] = [this.#source, this.#target].map((box) => box.value.trim() || undefined);
    const parameters = (src_lang || tgt_lang) && { src_lang, tgt_lang };
    return { json: { inputs: this.#text.value, parameters } };
  }

  present([answer]) {
    return h("p.text", {}, answer.get("translation_text").trim() || "The translation is empty.");
  }
}

class SpeechTab extends TextTab {
  #text = textBox(STORY);
  element = field("Text to speak", this.#text);

  describe() {
    return { json: { inputs: this.#text.value } };
  }
}

class TranscriptionTab extends FileTab {
  #language = h("input", { placeholder: "default", spellcheck: false });
  #timestamps = h("select", {}, options(Object.entries({ "": "None", true: "Segments", word: "Words" })));
  #translates = checkbox("Translate to English");

  constructor(changed) {
    super(changed, { label: "Choose a recording", hint: "or drop it here." });
    this.picker.input.accept = "audio/*,video/*";
    const fields = [field("Language", this.#language), field("Timestamps", this.#timestamps)];
    const hint = h("p.hint", {}, "A language, translation and segments are for Whisper.");
    this.element.append(h("div.row.baseline", {}, fields, this.#translates.element), hint);
  }

  describe() {
    const parameters = Object.entries({
      language: this.#language.value.trim(),
      task: this.#translates.input.checked && "translate",
      return_timestamps: this.#timestamps.value,
    });
    return { ...super.describe(), parameters: parameters.filter(([, value]) => value) };
  }

  async present(answer, { file }) {
    const seconds = (time) => (time === null ? "" : Number(time).toFixed(2));
    const rows = (answer.get("chunks") ?? []).map((one) => [
      one.get("text"),
      ...(one.get("timestamp") ?? []).map(seconds),
    ]);
    return h(
      "div.stack",
      {},
      h("div.gallery", {}, await mediaElement(file, file.name)),
      h("p.text", {}, answer.get("text").trim() || "The transcript is empty."),
      rows.length && table("Times are in seconds", ["Text", "From", "To"], rows),
    );
  }
}

const TABS = new Map([
  ["sentence-embeddings", ["Texts", EmbeddingTab]],
  ["sentence-similarity", ["Texts", EmbeddingTab]],
  ["text-ranking", ["Texts", RankingTab]],
  ["question-answering", ["Question", QuestionTab]],
  ["summarization", ["Text", SummaryTab]],
  ["translation", ["Text", TranslationTab]],
  ["automatic-speech-recognition", ["Audio", TranscriptionTab]],
  ["text-to-audio", ["Text", SpeechTab]],
]);

/** By label. Most tasks have none. */
export function tabsForTask(task, changed) {
  const [label, Tab] = TABS.get(task) ?? [];
  return Tab ? { [label]: new Tab(changed) } : {};
}
