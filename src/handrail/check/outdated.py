"""Calls that transformers 4 took, and transformers 5 does not."""

import ast
import re
from collections.abc import Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.generation_configs import find_old_configs
from handrail.check.models import loads_weights
from handrail.check.program import argument, last_name

_PIN = "put transformers<5 in requirements.txt"
_REMOVED_NAMES = {
    "AutoModelForVision2Seq": "AutoModelForImageTextToText",
    "AutoModelWithLMHead": "AutoModelForCausalLM or AutoModelForSeq2SeqLM",
    **{
        f"{family}FeatureExtractor": f"{family}ImageProcessor"
        for family in (
            "Beit",
            "CLIP",
            "ConvNext",
            "DPT",
            "DeiT",
            "Detr",
            "Donut",
            "Segformer",
            "ViT",
            "Yolos",
        )
    },
}
_REMOVED_METHODS = {
    "as_target_tokenizer": "tokenizer(text_target=...)",
    "batch_encode_plus": "tokenizer(...)",
    "encode_plus": "tokenizer(...)",
    "prepare_seq2seq_batch": "tokenizer(..., text_target=...)",
}
_REMOVED_OPTIONS = {
    "resume_download": "Leave it out",
    "use_auth_token": "Use token=",
    "use_flash_attention_2": "Use attn_implementation=",
}
_REMOVED_TASKS = re.compile(
    r"(visual-)?question-answering|vqa|summarization|translation\w*|text2text-generation|image-to-(text|image)"
)
_TEXT_WORDS = re.compile(r"prompt|text|question|quer(y|ies)|caption|instruction|chat_template", re.IGNORECASE)
_PICTURE_WORDS = re.compile(r"image|img|picture|photo|frame|pil", re.IGNORECASE)


def find_outdated_calls(analysis: CodeAnalysis) -> Iterator[Finding]:
    if analysis.packages.has_transformers_4:
        return
    program = analysis.program
    for call in program.nodes(ast.Call):
        yield from _curable(analysis, call)
        yield from find_old_configs(analysis, call)
        for node, what, edit in _removed(analysis, call):
            yield _gone(analysis, node, what, edit)
    named = [(node, program.dotted(node)) for node in program.nodes(ast.Attribute)]
    imported = [
        (alias, f"{statement.module}.{alias.name}")
        for statement in program.nodes(ast.ImportFrom)
        if not isinstance(program.parents[statement], ast.Try | ast.ExceptHandler)
        or isinstance(program.scope(statement), ast.FunctionDef)
        for alias in statement.names
    ]
    for place, dotted in (*named, *imported):
        package, _, name = dotted.partition(".")
        if package == "transformers" and name in _REMOVED_NAMES:
            yield _gone(analysis, place, name, f"Use {_REMOVED_NAMES[name]}")


def _gone(analysis: CodeAnalysis, node: ast.AST, what: str, edit: str) -> Finding:
    problem = f"transformers 5 has no {what}."
    return analysis.program.finding(node, Kind.OUTDATED_CALL, Severity.ERROR, problem, f"{edit}, or {_PIN}.")


def _curable(analysis: CodeAnalysis, call: ast.Call) -> Iterator[Finding]:
    if _gives_text_first(analysis, call):
        problem = "The processor is given its text first; transformers 5 takes the images first."
        yield analysis.curable(
            call, Kind.OUTDATED_CALL, Severity.ERROR, problem, "pass text= and images= by name"
        )
    for name in ("load_in_4bit", "load_in_8bit") if _loads_with_transformers(analysis, call) else ():
        for option in analysis.values.options(call, name):
            edit = f"pass quantization_config=BitsAndBytesConfig({name}=True)"
            yield analysis.curable(
                option, Kind.OUTDATED_CALL, Severity.ERROR, f"transformers 5 has no {name}=.", edit
            )


def _removed(analysis: CodeAnalysis, call: ast.Call) -> Iterator[tuple[ast.AST, str, str]]:
    name = last_name(call)
    if name in _REMOVED_METHODS and name not in analysis.program.definitions:
        yield call, f"{name}()", f"Use {_REMOVED_METHODS[name]}"
    if name == "from_pretrained" and _loads_with_transformers(analysis, call):
        for option, edit in _REMOVED_OPTIONS.items():
            yield from ((node, f"{option}=", edit) for node in analysis.values.options(call, option))
    if analysis.program.dotted(call) == "transformers.pipeline":
        for task, _ in analysis.values.texts(argument(call, 0, "task")):
            if _REMOVED_TASKS.fullmatch(task):
                yield call, f"{task} pipeline", "Call the model itself"


def _loads_with_transformers(analysis: CodeAnalysis, call: ast.Call) -> bool:
    dotted = analysis.program.dotted(call)
    return dotted.startswith("transformers.") and loads_weights(dotted)


def _gives_text_first(analysis: CodeAnalysis, call: ast.Call) -> bool:
    makers = [analysis.program.dotted(value) for value in analysis.program.assigned(call.func)]
    if not (call.args and any(re.fullmatch(r"transformers\.\w*Processor\.\w+", maker) for maker in makers)):
        return False
    if argument(call, None, "images"):
        return True
    if len(call.args) < 2 or argument(call, None, "text"):
        return False
    first, second = (_looks_like(analysis, node) for node in call.args[:2])
    return (first == "text" and second != "text") or (second == "picture" and first != "picture")


def _looks_like(analysis: CodeAnalysis, node: ast.expr) -> str | None:
    """Types are not known, so this goes by the words in the expression, or else in what is assigned to it."""
    for expression in (node, *analysis.program.assigned(node)):
        parts = list(ast.walk(expression))
        keys = [part.slice for part in parts if isinstance(part, ast.Subscript)]
        words = " ".join(
            [*map(last_name, parts), *(str(k.value) for k in keys if isinstance(k, ast.Constant))]
        )
        if isinstance(expression, ast.JoinedStr | ast.Constant) or _TEXT_WORDS.search(words):
            return "text"
        if _PICTURE_WORDS.search(words):
            return "picture"
    return None
