"""Tries every causal and image-text architecture of the installed transformers on the engine.

python -m tests.sweep [--only causal|image-text] [--every-format] [--verbose] [MODEL_TYPE ...]

Each verdict goes into record.json, from which `make reference` lists the supported models.
"""

import argparse
import gc
import json
import multiprocessing
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.models import build_module_network
from handrail.engine.ops import choose_ops
from tests.support.architectures import CAUSAL, IMAGE_TEXT, tiny_model
from tests.support.processors import tiny_seeing
from tests.sweep.pictures import Chats, check_pictures, check_rounded_pictures, check_tower_adapter
from tests.sweep.text import check_adapter, check_rounded, check_text

ENGINE, FALLBACK, UNBUILT, WRONG = "engine", "fallback", "not built", "WRONG"
_KINDS = {"causal": CAUSAL, "image-text": IMAGE_TEXT}
_RECORD = Path(__file__).with_name("record.json")
_LIMIT_S = 60
_LIMIT_BYTES = 4 * 2**30


def load(folder, weights):
    return build_module_network(read_config(folder), StoredTensors(folder), choose_ops(weights, "cpu"))


def judge(kind, name, formats, folder, report):
    """Reports ahead of each stage what its failure would mean, as it may end the process."""
    report(UNBUILT)
    (_judge_text if kind == "causal" else _judge_pictures)(name, formats, folder, report)
    report(ENGINE)


def _judge_text(name, formats, folder, report):
    model = tiny_model(name)
    with _loading(model, [{"input_ids": torch.arange(3, 60)[None]}], folder, report):
        network = load(folder, Weights.EXACT)
    check_text(model, network)
    check_adapter(model, network, folder / "adapter")
    for weights in formats:
        check_rounded(network, load(folder, weights))


def _judge_pictures(name, formats, folder, report):
    model, processor = tiny_seeing(name)
    chats = Chats(processor)
    with _loading(model, map(chats.inputs, chats.conversations()), folder, report):
        exact = chats.open(load(folder, Weights.EXACT))
    check_pictures(model, exact)
    check_tower_adapter(model, exact, folder / "adapter")
    for weights in formats:
        check_rounded_pictures(exact, chats.open(load(folder, weights)))


@contextmanager
def _loading(model, samples, folder, report):
    model.save_pretrained(folder)
    with torch.inference_mode():
        if not all(model(**inputs).logits.isfinite().all() for inputs in samples):
            raise ValueError("transformers' own logits are not finite.")
    report(WRONG)
    try:
        yield
    except HandrailError as error:
        if error.code is ErrorCode.UNSUPPORTED:
            report(FALLBACK)
        raise


def _judge_in_child(kind, name, formats, folder, pipe, is_verbose):
    most_bytes = psutil.Process().memory_info().vms + _LIMIT_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    try:
        judge(kind, name, formats, folder, lambda verdict: pipe.send({"verdict": verdict}))
        pipe.send({"reason": ""})
    except Exception as error:
        if is_verbose:
            traceback.print_exc()
        named = "" if isinstance(error, HandrailError | AssertionError) else f"{type(error).__name__}: "
        pipe.send({"reason": named + " ".join(str(error).split())[:200]})


def judge_apart(kind, name, formats, is_verbose):
    """In a fork, which has transformers imported already."""
    found = {"verdict": UNBUILT, "reason": "It crashed, or ran out of time."}
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver, sender:
        arguments = (kind, name, formats, Path(folder), sender, is_verbose)
        child = multiprocessing.get_context("fork").Process(target=_judge_in_child, args=arguments)
        child.start()
        child.join(_LIMIT_S)
        child.kill()
        while receiver.poll():
            found |= receiver.recv()
    return found["verdict"], found["reason"]


def record(kind, name, verdict):
    """Verdicts on another release of transformers are dropped."""
    known = json.loads(_RECORD.read_text()) if _RECORD.exists() else {}
    if known.get("transformers") != transformers.__version__:
        known = {"transformers": transformers.__version__}
    known.setdefault(kind, {})[name] = verdict
    _RECORD.write_text(json.dumps(known, indent=2, sort_keys=True) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--only", choices=_KINDS)
    parser.add_argument("--every-format", action="store_true", help="of weights, and not only exact and int8")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args()
    if unknown := set(options.names) - {*CAUSAL, *IMAGE_TEXT}:
        parser.error(f"transformers has no such architecture: {', '.join(sorted(unknown))}")
    formats = [one for one in Weights if one is not Weights.EXACT] if options.every_format else [Weights.INT8]
    torch.set_num_threads(1)  # a fork has no other
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # what this imports, no child has to
        judge("causal", "gpt2", (), Path(folder), lambda verdict: None)
    gc.freeze()
    counts = {kind: Counter() for kind in _KINDS if options.only in (None, kind)}
    for kind, count in counts.items():
        for name in _KINDS[kind]:
            if name in (options.names or [name]):
                verdict, reason = judge_apart(kind, name, formats, options.verbose)
                count[verdict] += 1
                record(kind, name, verdict)
                print(f"{kind:11}{name:26}{verdict:10}{reason}".rstrip(), flush=True)
    for kind, count in counts.items():
        print(f"{kind}: " + ", ".join(f"{count[one]} {one}" for one in (ENGINE, FALLBACK, UNBUILT, WRONG)))
    return any(count[WRONG] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
