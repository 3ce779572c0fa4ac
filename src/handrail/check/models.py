"""The models that the code loads: where each comes from, and whether it fits in memory."""

import ast
import functools
import re
from collections.abc import Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import argument, last_name
from handrail.check.sizes import measure
from handrail.check.values import KnownValue
from handrail.targets.resolve import find_path
from handrail.targets.weight_sizes import WeightSize, gibibytes

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_WITHOUT_WEIGHTS = re.compile(
    r"(Tokenizer(Fast)?|Processor(Fast)?|Config|Extractor|Scheduler|PeftModel)\.\w+$"
)
_SOURCE_KEYWORDS = ("pretrained_model_name_or_path", "model_name_or_path", "model_id", "repo_id", "model")
_SOURCE_POSITIONS = {
    "CrossEncoder": 0,
    "SentenceTransformer": 0,
    "from_pretrained": 0,
    "hf_hub_download": 0,
    "load_adapter": 0,
    "pipeline": 1,
    "snapshot_download": 0,
}
_BYTES_PER_WEIGHT = {"float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}


def loads_weights(dotted: str) -> bool:
    return dotted.endswith((".from_pretrained", ".pipeline")) and not _WITHOUT_WEIGHTS.search(dotted)


def find_model_faults(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, aliases = analysis.program, analysis.conditions.aliases
    measure_once, told = functools.cache(measure), set()
    for call in program.nodes(ast.Call):
        for source, found in _sources(analysis, call):
            is_own = isinstance(found.origin, ast.arg)
            local = find_path(aliases.get(source, source))
            if not local and (fault := _misplaced(analysis, source, found)):
                yield fault
                continue
            if not local and not _HUB_ID.fullmatch(source):
                continue
            if not local and source not in told:
                told.add(source)
                yield _hub_id(analysis, source, found)
            measured = (is_own and analysis.code.hub_id) or str(local or source)
            if loads_weights(program.dotted(call)) and (size := measure_once(measured)):
                yield from _too_large(
                    analysis, call, "The model in this folder" if is_own else f"'{source}'", size
                )


def _sources(analysis: CodeAnalysis, call: ast.Call) -> list[tuple[str, KnownValue]]:
    name, dotted = last_name(call), analysis.program.dotted(call)
    if name not in _SOURCE_POSITIONS or (name == "pipeline" and dotted != "transformers.pipeline"):
        return []
    position = 1 if re.search(r"\bPeftModel\w*\.from", dotted) else _SOURCE_POSITIONS[name]
    return analysis.values.texts(argument(call, position, *_SOURCE_KEYWORDS))


def _misplaced(analysis: CodeAnalysis, source: str, found: KnownValue) -> Finding | None:
    if source == "/repository" or source.startswith("/repository/"):
        problem = f"'{source}' is where Inference Endpoints keeps the model, and does not exist here."
    elif source and find_path(str(analysis.code.folder / source)):
        problem = f"'{source}' is looked for in the server's working directory, not in the model's folder."
    else:
        return None
    remedy = "Build the path from the constructor's argument, or from __file__."
    return analysis.program.finding(found.origin, Kind.MODEL_PATH, Severity.ERROR, problem, remedy)


def _hub_id(analysis: CodeAnalysis, source: str, found: KnownValue) -> Finding:
    problem = f"'{source}' comes from the Hub, not from the model's folder."
    remedy = f"To load a local copy or a smaller model, serve with --alias {source}=FOLDER"
    remedy += f", or with --env {found.setting}=FOLDER." if found.setting else "."
    return analysis.program.finding(found.origin, Kind.HUB_ID, Severity.WARNING, problem, remedy)


def _too_large(analysis: CodeAnalysis, call: ast.Call, name: str, size: WeightSize) -> Iterator[Finding]:
    machine = analysis.conditions.machine
    needed, form = _loaded_bytes(analysis, call, size)
    if machine.holds(needed):
        return
    problem = (
        f"{name} needs about {gibibytes(needed)} {form}, going by {size.evidence}; "
        f"this machine has {gibibytes(machine.memory_bytes)} of memory."
    )
    severity = Severity.WARNING if machine.has_cuda else Severity.ERROR  # the GPU's memory is not known
    if form == "as fp32" and machine.holds(needed / 2):
        edit = f"pass dtype=torch.bfloat16, which needs {gibibytes(needed / 2)}"
        yield analysis.curable(call, Kind.MODEL_SIZE, severity, problem, edit)
    else:
        remedy = "Load a smaller or a quantised model; --alias replaces a Hub id without an edit."
        yield analysis.program.finding(call, Kind.MODEL_SIZE, severity, problem, remedy)


def _loaded_bytes(analysis: CodeAnalysis, call: ast.Call, size: WeightSize) -> tuple[float, str]:
    """Where the code leaves a choice, the smallest."""
    values = analysis.values
    if size.is_quantised:
        return size.stored_bytes, "as it is stored"
    given = values.options(call, "quantization_config")
    configs = [node for node in given if not (isinstance(node, ast.Constant) and node.value is None)]
    makers = [maker for node in configs for maker in (node, *analysis.program.assigned(node))]
    calls = [one for one in (call, *makers) if isinstance(one, ast.Call)]
    if any(values.turns_on(one, "load_in_8bit") for one in calls):
        return size.parameters * 1.05, "in 8 bits"
    if configs or any(values.turns_on(one, "load_in_4bit") for one in calls):
        return size.parameters * 0.6, "in 4 bits"
    options = values.options(call, "dtype", "torch_dtype")
    named = [text.removeprefix("torch.") for option in options for text, _ in values.texts(option)]
    widths = [_BYTES_PER_WEIGHT.get(name) for name in named]
    stored_width = round(size.stored_bytes / max(size.parameters, 1))
    default = 4 if analysis.packages.has_transformers_4 and not options else stored_width
    width = min((width or stored_width for width in widths), default=default)
    return size.parameters * width, "as fp32" if width == 4 else f"in {width * 8} bits"
