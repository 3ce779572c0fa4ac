// The view of a Triton model: a form made from its config, sent to infer or, if decoupled, generate_stream.

import { codeBlock, describeValue, passagesOf, saveLink, showEvents } from "./answers.js";
import { isHalf, readOutputs } from "./binary.js";
import { highlight } from "./code.js";
import { checkbox, field, fill, h, options } from "./dom.js";
import { Exchange } from "./exchange.js";
import { parseJson } from "./json.js";
import { SequenceField } from "./sequence-field.js";
import { lostNames, readControls, writeControls } from "./storage.js";
import { TensorField, tensorTitle } from "./tensor-field.js";
import { nest } from "./tensors.js";

const NEEDS_GRPC = "A decoupled model takes and gives only JSON over HTTP; use gRPC for";

export class TritonView {
  #version = h("select", { "aria-label": "Version" });
  #chosenVersion = null; // by the user; it stands while that version is away
  #inputs = h("div.stack");
  #parameters = h("input.code", { placeholder: '{"priority": 1}', spellcheck: false });
  #wantsBytes = checkbox("Receive BYTES outputs as binary, for images and other files");
  #fields = [];
  #sequence = null;
  #formFor = ""; // the tensors that the form was made for

  constructor(server, model) {
    this.model = model;
    const fields = [this.#inputs, field("Parameters, as JSON", this.#parameters), this.#wantsBytes.element];
    this.fields = h("div.stack.padded", {}, fields);
    this.exchange = new Exchange(server, this, this.#version, this.fields);
    this.element = this.exchange.element;
    this.#version.oninput = () => {
      this.#chosenVersion = Number(this.#version.value);
      this.update(this.versions);
    };
  }

  update(versions) {
    this.versions = versions;
    this.model = versions.find((one) => one.version === this.#chosenVersion) ?? versions.at(-1);
    const numbers = versions.map((one) => one.version);
    const hasNewVersions = String(numbers) !== String([...this.#version.options].map((one) => one.value));
    if (hasNewVersions) {
      fill(this.#version, options(numbers.map((number) => [number, `Version ${number}`])));
      this.#version.value = this.model.version;
      this.#version.hidden = numbers.length < 2;
    }
    // While it loads or after it has failed to, a model's tensors may be unknown. Its form is then kept.
    this.model = { ...this.model, tensors: this.model.tensors ?? JSON.parse(this.#formFor || "null") };
    const hasNewTensors = this.#formFor !== JSON.stringify(this.model.tensors);
    if (hasNewTensors) {
      const before = this.snapshot();
      this.#makeForm(this.model.tensors);
      this.#fillIn(before);
    }
    if (hasNewVersions || hasNewTensors) this.exchange.code.refresh();
  }

  stop() {
    this.exchange.stop();
  }

  snapshot() {
    const files = this.#fields.filter((one) => one.file).map((one) => [one.spec.name, one.file]);
    return { files, controls: readControls(this.fields), version: this.#chosenVersion };
  }

  restore(snapshot) {
    this.#chosenVersion = snapshot.version;
    this.#fillIn(snapshot);
    this.exchange.reportLoss(lostNames(snapshot.files.map(([, file]) => file)));
    this.exchange.code.refresh();
  }

  describe() {
    const { name, version, tensors } = this.model;
    const inputs = this.#fields.filter((one) => one.isIncluded).map((one) => one.read());
    const suffix = this.versions.length > 1 ? `/versions/${version}` : "";
    const path = `v2/models/${encodeURIComponent(name)}${suffix}`;
    const outputs = tensors?.outputs ?? [];
    if (tensors?.is_decoupled) return streamRequest(path, inputs, outputs, this.#readParameters());
    return inferRequest(path, inputs, outputs, this.#readParameters(), this.#wantsBytes.input.checked);
  }

  async show(response, element, request) {
    this.#sequence?.advance();
    if (request.expects === "events") return showEvents(response, element);
    const body = await response.blob();
    for (const output of await readOutputs(body, response.headers)) {
      const { name, shape, elements } = output;
      const fitsShape = elements.length === shape.reduce((total, size) => total * size, 1);
      const gallery = h("div.gallery");
      const value = fitsShape ? nest(elements, shape) : elements;
      const json = codeBlock(name, highlight(await describeValue(value, gallery)));
      element.append(h("div.output", {}, h("h3", {}, tensorTitle(output)), gallery, passagesOf(value), json));
    }
    element.append(saveLink(body, request.expects === "file" ? "answer.bin" : "answer.json"));
  }

  #fillIn({ files, controls }) {
    writeControls(this.fields, controls);
    const filesByName = new Map(files.filter(([, file]) => file instanceof File));
    for (const one of this.#fields) one.setFile(filesByName.get(one.spec.name) ?? null);
  }

  #makeForm(tensors) {
    this.#formFor = JSON.stringify(tensors);
    const {
      inputs = [],
      outputs = [],
      max_batch_size: rows,
      is_decoupled,
      sequence_batching,
    } = tensors ?? {};
    this.#fields = inputs.map((spec) => new TensorField(spec, () => this.exchange.code.refresh()));
    this.#sequence = sequence_batching ? new SequenceField(sequence_batching) : null;
    this.#wantsBytes.element.hidden = is_decoupled || !outputs.some((spec) => spec.datatype === "BYTES");
    const hints = [
      inputs.length ? "Values are a JSON list, or one value that fills the shape." : "No inputs are known.",
      rows && `The first size is the batch, of up to ${rows}.`,
      is_decoupled && "The model is decoupled, so its responses are streamed.",
    ];
    const hint = h("p.hint", {}, hints.filter(Boolean).join(" "));
    fill(
      this.#inputs,
      hint,
      this.#fields.map((one) => one.element),
      this.#sequence?.element,
    );
  }

  #readParameters() {
    const text = this.#parameters.value.trim();
    const given = text ? parseJson(text) : new Map();
    if (!(given instanceof Map)) throw new Error("The parameters must be a JSON object.");
    const parameters = new Map([...Object.entries(this.#sequence?.parameters() ?? {}), ...given]);
    return parameters.size ? parameters : undefined;
  }
}

function inferRequest(path, inputs, outputs, parameters, wantsBytes) {
  const entryOf = ({ name, datatype, shape, elements, binary }) => ({
    name,
    datatype,
    shape,
    ...(binary ? { parameters: { binary_data_size: new Blob(binary).size } } : { data: elements }),
  });
  const isBinary = ({ datatype }) => isHalf(datatype) || (wantsBytes && datatype === "BYTES");
  const wishOf = (spec) => ({
    name: spec.name,
    parameters: isBinary(spec) ? { binary_data: true } : undefined,
  });
  const wishes = outputs.some(isBinary) ? outputs.map(wishOf) : undefined;
  return {
    path: `${path}/infer`,
    json: { inputs: inputs.map(entryOf), outputs: wishes, parameters },
    tail: inputs.flatMap((input) => input.binary ?? []),
    expects: wishes ? "file" : "text",
  };
}

function streamRequest(path, inputs, outputs, parameters) {
  const unfit = inputs.find((input) => input.binary) ?? outputs.find((output) => isHalf(output.datatype));
  if (unfit) throw new Error(`${NEEDS_GRPC} ${unfit.name}.`);
  const json = new Map(inputs.map(({ name, shape, elements }) => [name, nest(elements, shape)]));
  if (parameters) json.set("parameters", parameters);
  return { path: `${path}/generate_stream`, json, expects: "events" };
}
