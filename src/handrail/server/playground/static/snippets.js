// A request as a command for bash or zsh, and as a Python program.
// Files appear by name, and the key as its variable.

import { formatJson, spellJson, UNSEEN } from "./json.js";
import { Embedded, filesOf, headersOf, JSON_LENGTH_HEADER, jsonPieces, typeOf } from "./request.js";

const LONGEST_ARGUMENT = 8000; // characters; the system limits a program's arguments, but not a builtin's
const PYTHON_WORDS = new Map([
  ["true", "True"],
  ["false", "False"],
  ["null", "None"],
  ["NaN", 'float("nan")'],
  ["Infinity", 'float("inf")'],
  ["-Infinity", 'float("-inf")'],
]);

const quote = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const escapes = (bytes, prefix, base, width) =>
  Array.from(bytes, (byte) => prefix + byte.toString(base).padStart(width, "0")).join("");
const quoteName = (name) =>
  quote(name).replace(UNSEEN, (one) => `'$'${escapes(new TextEncoder().encode(one), "\\", 8, 3)}''`);

export function curlSnippet(request, url, hasKey) {
  const lines = [
    `curl ${request.expects === "events" ? "-N " : ""}${quote(url)}`,
    hasKey && '-H "Authorization: Bearer $HANDRAIL_API_KEY"',
    ...Object.entries(headersOf(request)).map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    request.expects === "file" && "--output answer.bin",
    curlBody(request),
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

const curlPath = (file) => (file.name === "-" ? "./-" : file.name); // which would be the standard input

function curlField([name, value]) {
  if (!(value instanceof File)) return `--form-string ${quoteName(`${name}=${value}`)}`;
  const path = curlPath(value).replace(/["\\]/g, "\\$&");
  return `-F ${quoteName(`${name}=@"${path}";type=${typeOf(value)}`)}`;
}

function curlBody({ json, tail = [], file, form }) {
  if (form) return form.map(curlField).join(" \\\n  ");
  if (file) return `--data-binary ${quoteName(`@${curlPath(file)}`)}`;
  const pieces = jsonPieces(json);
  const word = pieces
    .map((piece) =>
      piece instanceof File ? `"$(base64 < ${quoteName(piece.name)} | tr -d '\\n')"` : quote(piece),
    )
    .join("");
  if (pieces.length === 1 && !tail.length && word.length < LONGEST_ARGUMENT) return `-d ${word}`;
  const printers = tail.map((part) =>
    part instanceof File ? `cat < ${quoteName(part.name)}` : `printf '${escapes(part, "\\", 8, 3)}'`,
  );
  return `--data-binary @<(${[`printf %s ${word}`, ...printers].join("\n")})`;
}

export function pythonSnippet(request, url, hasKey) {
  const { json, tail = [], form, expects } = request;
  const embeds = json !== undefined && jsonPieces(json).length > 1;
  const imports = [
    embeds && "import base64",
    (json !== undefined || expects === "events") && "import json",
    hasKey && "import os",
    (filesOf(request).length || expects === "file") && "from pathlib import Path",
  ];
  const headers = Object.entries(headersOf(request)).map(
    ([name, value]) =>
      `"${name}": ${name === JSON_LENGTH_HEADER ? "str(len(head))" : JSON.stringify(value)},`,
  );
  if (hasKey) headers.unshift('"Authorization": "Bearer " + os.environ["HANDRAIL_API_KEY"],');
  const statements = [
    form && `fields = [\n${form.map(pythonField).join("")}]`,
    json !== undefined && `body = ${formatJson(json, spellPython, "    ")}`,
    tail.length && "head = json.dumps(body).encode()",
    headers.length && `headers = {\n    ${headers.join("\n    ")}\n}`,
    "response = requests.post(",
    `    ${JSON.stringify(url)},`,
    headers.length && "    headers=headers,",
    form ? "    files=fields," : `    data=${pythonBody(request)},`,
    expects === "events" && "    stream=True,",
    ")",
    "if not response.ok:\n    raise SystemExit(response.text)",
    pythonEnding(request),
  ];
  const lines = (parts) => parts.filter(Boolean).join("\n");
  const encoder = "\ndef encoded(name):\n    return base64.b64encode(Path(name).read_bytes()).decode()\n";
  return [lines(imports), "import requests", embeds && encoder, lines(statements)]
    .filter(Boolean)
    .join("\n\n");
}

function spellPython(leaf) {
  if (leaf instanceof Embedded) {
    return `${leaf.prefix && `${JSON.stringify(leaf.prefix)} + `}encoded(${spellJson(leaf.file.name)})`;
  }
  const text = spellJson(leaf);
  return PYTHON_WORDS.get(text) ?? text;
}

function pythonField([name, value]) {
  const parts =
    value instanceof File
      ? [spellJson(value.name), pythonBody({ file: value }), spellJson(typeOf(value))]
      : ["None", spellJson(value)];
  return `    (${spellJson(name)}, (${parts.join(", ")})),\n`;
}

function pythonBody({ tail = [], file }) {
  const bytesOf = (part) =>
    part instanceof File
      ? `Path(${spellJson(part.name)}).read_bytes()`
      : `b"${escapes(part, "\\x", 16, 2)}"`;
  if (file) return bytesOf(file);
  return tail.length ? ["head", ...tail.map(bytesOf)].join(" + ") : "json.dumps(body)";
}

function pythonEnding({ expects, textAt }) {
  if (expects === "file") return 'Path("answer.bin").write_bytes(response.content)';
  if (expects === "text") return "print(response.text)";
  const loop = [
    "for line in response.iter_lines(chunk_size=None):",
    '    if line.startswith(b"data: ") and line != b"data: [DONE]":',
    '        event = json.loads(line.removeprefix(b"data: "))',
  ];
  if (!textAt) return [...loop, "        print(event)"].join("\n");
  const piece = textAt.map((key, index) => (index < textAt.length - 1 ? `["${key}"]` : `.get("${key}")`));
  return [
    ...loop,
    '        if "error" in event:',
    '            raise SystemExit(event["error"]["message"])',
    '        for choice in event["choices"]:',
    `            print(choice${piece.join("")} or "", end="", flush=True)`,
    "print()",
  ].join("\n");
}
