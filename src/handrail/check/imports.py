"""Packages that the code needs: those that it imports, and those that transformers imports for it."""

import ast
import re
from collections.abc import Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.packages import distribution_of, is_installed
from handrail.check.program import Program, last_name
from handrail.check.sources import Import, imported_modules

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


def find_missing_imports(analysis: CodeAnalysis) -> Iterator[Finding]:
    program = analysis.program
    statements: list[Import] = [*program.nodes(ast.Import), *program.nodes(ast.ImportFrom)]
    is_open_ended = analysis.packages.may_bring_more or _finds_its_own_packages(program)
    for statement in statements:
        if _is_optional(program, statement):
            continue
        is_conditional = any(isinstance(parent, ast.If) for parent, _ in program.ancestors(statement))
        if isinstance(statement, ast.ImportFrom) and statement.level:
            yield from _check_relative(program, statement, is_sure=not is_conditional)
            continue
        for module in (name.partition(".")[0] for name in imported_modules(statement)):
            if _is_provided(analysis, module):
                continue
            problem = f"'{module}' is not installed, not beside this file and not named in requirements.txt."
            remedy = (
                f"Add the package that holds it (probably {distribution_of(module)}) to requirements.txt."
            )
            severity = Severity.WARNING if is_open_ended or is_conditional else Severity.ERROR
            yield program.finding(statement, Kind.IMPORT, severity, problem, remedy)


def _is_provided(analysis: CodeAnalysis, module: str) -> bool:
    entries = (entry.name for root in analysis.program.sources.roots for entry in root.iterdir())
    is_own = any(
        name == module or (name.startswith(f"{module}.") and name.endswith((".py", ".so")))
        for name in entries
    )
    return is_own or is_installed(module) or analysis.packages.declares(module)


def _check_relative(program: Program, statement: ast.ImportFrom, *, is_sure: bool) -> Iterator[Finding]:
    file = program.file(statement)
    names = [statement.module] if statement.module else [alias.name for alias in statement.names]
    for folder in file.parents[statement.level - 1 : statement.level]:
        if not statement.module and (folder / "__init__.py").is_file():
            continue  # which may define any name
        present = {entry.name.partition(".")[0] for entry in folder.iterdir()}
        for name in (name for name in names if name.partition(".")[0] not in {*present, "*"}):
            severity = Severity.ERROR if is_sure else Severity.WARNING
            problem = f"The model has no module '{'.' * statement.level}{name}'."
            yield program.finding(
                statement, Kind.IMPORT, severity, problem, "Add the file, or mend its name."
            )


def _finds_its_own_packages(program: Program) -> bool:
    extends_path = any(program.dotted(node) == "sys.path" for node in program.nodes(ast.Attribute))
    texts = (str(node.value) for node in program.nodes(ast.Constant))
    return extends_path or any(text == "pip" or text.startswith("pip install") for text in texts)


def _is_optional(program: Program, statement: ast.stmt) -> bool:
    for parent, child in program.ancestors(statement):
        if isinstance(parent, ast.With) and last_name(parent.items[0].context_expr) == "suppress":
            return True
        if isinstance(parent, ast.ExceptHandler):
            return True  # the second choice, needed only if the first fails
        if not (isinstance(parent, ast.Try) and child in parent.body):
            continue
        # A catch-all around a whole method only turns the failure into another.
        is_narrow = (
            all(isinstance(step, Import | ast.Assign) for step in parent.body) and len(parent.body) < 5
        )
        for handler in parent.handlers:
            caught = set(map(last_name, ast.walk(handler.type))) if handler.type else {"Exception"}
            is_caught = caught & _IMPORT_ERRORS or (is_narrow and caught & {"Exception", "BaseException"})
            if is_caught and not isinstance(handler.body[-1], ast.Raise):
                return True
    return False


def find_undeclared_needs(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, told = analysis.program, set()
    for node, module, purpose in _needs(analysis):
        if module in told:
            continue
        told.add(module)
        if module == "torchcodec":
            yield _ffmpeg_finding(analysis, node)
        is_here = is_installed(module)
        # Inference Endpoints has accelerate too, so nobody declares it.
        if analysis.packages.declares(module) or (is_here and module == "accelerate"):
            continue
        state = "is installed here, but is not" if is_here else "is neither installed nor"
        missing = Severity.WARNING if analysis.packages.may_bring_more else Severity.ERROR
        problem = f"{purpose} needs {module}, which {state} in requirements.txt."
        severity = Severity.NOTE if is_here else missing
        yield program.finding(node, Kind.UNDECLARED_NEED, severity, problem, f"Add {module} to that file.")


def _ffmpeg_finding(analysis: CodeAnalysis, node: ast.AST) -> Finding:
    is_here = analysis.conditions.machine.has_ffmpeg
    problem = f"torchcodec needs FFmpeg's libraries, which this machine {'has' if is_here else 'lacks'}."
    remedy = "pip does not bring them: install the system's ffmpeg package wherever this model is served."
    severity = Severity.NOTE if is_here else Severity.ERROR
    return analysis.program.finding(node, Kind.UNDECLARED_NEED, severity, problem, remedy)


def _needs(analysis: CodeAnalysis) -> Iterator[tuple[ast.AST, str, str]]:
    program, values = analysis.program, analysis.values
    calls = program.nodes(ast.Call)
    for call in calls:
        name = last_name(call)
        is_quantised = values.turns_on(call, "load_in_4bit", "load_in_8bit")
        if name in ("BitsAndBytesConfig", "from_pretrained") and is_quantised:
            yield call, "bitsandbytes", "Loading in 4 or 8 bits"
        if name != "from_pretrained":
            continue
        if values.turns_on(call, "device_map"):
            yield call, "accelerate", "device_map"
        named = " ".join(
            [program.dotted(call), *(text for part in call.args for text, _ in values.texts(part))]
        )
        if "Processor" in program.dotted(call) and re.search("SmolVLM(2|Processor)", named):
            yield call, "num2words", "SmolVLM2's processor"
    # transformers 4 chose among other decoders.
    if "apply_chat_template" in map(last_name, calls) and not analysis.packages.has_transformers_4:
        for part in program.nodes(ast.Dict):
            kinds = [text for entry in values.entries(part, "type") for text, _ in values.texts(entry)]
            if "video" in kinds and values.entries(part, "path", "url"):
                yield part, "torchcodec", "Reading a video file"
