// A first request for a handler, or for the task of a pipeline.

export const FILE_PLACEHOLDER = "@FILE";

const SENTENCE = "Ada moved to Paris, and she loves it there.";
const LABELLED_FILE = { inputs: FILE_PLACEHOLDER, parameters: { candidate_labels: ["a cat", "a dog"] } };
const BODIES = new Map([
  ["fill-mask", { inputs: "Paris is the [MASK] of France." }],
  ["question-answering", { inputs: { question: "Where does Ada live?", context: SENTENCE } }],
  ["zero-shot-classification", { inputs: SENTENCE, parameters: { candidate_labels: ["travel", "sport"] } }],
  [
    "sentence-similarity",
    { inputs: { source_sentence: "A cat sleeps.", sentences: ["A kitten naps.", "Rates rose."] } },
  ],
  ["text-ranking", { inputs: { query: "The capital of France", texts: ["Rome", "Paris"] } }],
  [
    "table-question-answering",
    {
      inputs: {
        table: { city: ["Paris", "Rome"], river: ["Seine", "Tiber"] },
        query: "Which river is in Rome?",
      },
    },
  ],
  [
    "decision",
    { inputs: { state: SENTENCE, questions: { glad: { type: "noul", instructions: "Is Ada glad?" } } } },
  ],
  ["document-question-answering", { inputs: { image: FILE_PLACEHOLDER, question: "What is the total?" } }],
  ["keypoint-matching", { inputs: [FILE_PLACEHOLDER, FILE_PLACEHOLDER] }],
  ["zero-shot-audio-classification", LABELLED_FILE],
  ["zero-shot-image-classification", LABELLED_FILE],
  ["zero-shot-object-detection", LABELLED_FILE],
]);
const TAKES_A_FILE = /^(audio|automatic-speech|depth|image|mask|object|video)-/;

/** `isFile`: a file is best sent as the whole body. */
export function sampleFor(task) {
  if (TAKES_A_FILE.test(task)) return { isFile: true, body: { inputs: FILE_PLACEHOLDER } };
  const body = BODIES.get(task) ?? { inputs: task ? SENTENCE : "Hello!" };
  return { isFile: false, body, expects: task === "text-to-audio" ? "file" : "text" };
}
