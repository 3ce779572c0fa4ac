"""CUDA that the code uses without asking whether there is any."""

import ast
import re
from collections.abc import Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import Function, Program, argument, last_name, reachable

_CUDA = re.compile(r"cuda(:\d+)?")
_QUESTIONS = {"is_available", "device_count", "is_cuda", "is_flash_attn_2_available", "find_spec"}
_ANSWERS = re.compile(r"cuda(:\d*)?|cpu|gpu", re.IGNORECASE)
_FAILING_CALLS = re.compile(
    r"torch\.cuda\.(synchronize|set_device|(current|default)_(device|stream)|get_device_\w+|mem_get_info|init"
    r"|Stream|reset_\w+|memory_summary|set_per_process_memory_fraction|\w+Tensor)"
)
_DEVICE_FIRST = ("to", "Generator", "set_default_device", "autocast")
_EDIT = 'choose the device with "cuda" if torch.cuda.is_available() else "cpu"'


def find_cuda(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, has_cuda = analysis.program, analysis.conditions.machine.has_cuda
    worst: dict[ast.AST, tuple[bool, str]] = {}
    for call in program.nodes(ast.Call):
        for origin, spelling in _uses(analysis, call):
            if not _is_chosen(program, call, origin):
                worst[origin] = max(worst.get(origin, (False, "")), (_fails(call, spelling), spelling))
        yield from () if has_cuda else _flash_attention(analysis, call)
    yield from () if has_cuda else _refusals(analysis)
    for origin, (fails, spelling) in worst.items():
        severity = Severity.ERROR if fails and not has_cuda else Severity.WARNING
        here = "so this runs only where there is one" if has_cuda else "and this machine has none"
        yield analysis.curable(
            origin, Kind.CUDA, severity, f"{spelling} asks for a CUDA device, {here}.", _EDIT
        )


def _refusals(analysis: CodeAnalysis) -> Iterator[Finding]:
    """`--compat` cannot help code that asks, and stops at the true answer."""
    program = analysis.program
    demands = [(node, node.test, False) for node in program.nodes(ast.Assert)]
    raising = [node for node in program.nodes(ast.If) if node.body and isinstance(node.body[-1], ast.Raise)]
    for node, test, stops_if in (*demands, *((node, node.test, True) for node in raising)):
        is_plain = not any(isinstance(parent, ast.If) for parent, _ in program.ancestors(node))
        if is_plain and _asks(program, test) and analysis.values.truth(test) is stops_if:
            problem = "The code stops here without a CUDA device, and this machine has none."
            remedy = "Remove this test, then serve with --compat."
            yield program.finding(node, Kind.CUDA, Severity.ERROR, problem, remedy)


def _uses(analysis: CodeAnalysis, call: ast.Call) -> Iterator[tuple[ast.AST, str]]:
    """Where each CUDA device that this call is given is written, and how."""
    name, dotted, values = last_name(call), analysis.program.dotted(call), analysis.values
    if name == "cuda" and isinstance(call.func, ast.Attribute):
        yield call, ".cuda()"
    elif _FAILING_CALLS.fullmatch(dotted) or dotted == "torch.cuda.amp.autocast":
        yield call, f"{dotted}()"
    if name in analysis.program.definitions:
        return  # the model's own function is judged by what it does with the device
    given = values.options(call, "device", "device_map", "device_type", "map_location")
    given += call.args[:1] if name in _DEVICE_FIRST else call.args[1:2] if dotted == "torch.load" else []
    given += [entry for table in given if isinstance(table, ast.Dict) for entry in table.values]
    takes_index = name in ("to", "pipeline", "from_pretrained") or dotted.startswith("torch.")
    for found in (found for node in given for found in values.of(node)):
        if isinstance(found.value, str) and _CUDA.fullmatch(found.value):
            yield found.origin, f'"{found.value}"'
        elif takes_index and type(found.value) is int:
            yield found.origin, f"Device {found.value}"


def _fails(call: ast.Call, spelling: str) -> bool:
    """Without CUDA, autocast switches itself off, and a pipeline takes a device's number for the CPU."""
    is_numbered = (
        last_name(call) == "pipeline" and spelling.startswith("Device") and argument(call, None, "device")
    )
    return not (last_name(call) == "autocast" or is_numbered)


def _flash_attention(analysis: CodeAnalysis, call: ast.Call) -> Iterator[Finding]:
    program = analysis.program
    for text, found in analysis.values.option_texts(call, "attn_implementation", "_attn_implementation"):
        is_tried = any(_retries(parent) for parent, _ in program.ancestors(call))
        if text.startswith("flash_attention") and not (is_tried or _is_chosen(program, call, found.origin)):
            problem = f'"{text}" needs a CUDA device, and this machine has none.'
            yield program.finding(found.origin, Kind.CUDA, Severity.ERROR, problem, 'Use "sdpa" instead.')


def _retries(node: ast.AST) -> bool:
    handlers = node.handlers if isinstance(node, ast.Try) else ()
    return any(last_name(part) == "from_pretrained" for handler in handlers for part in ast.walk(handler))


def _is_chosen(program: Program, call: ast.Call, origin: ast.AST) -> bool:
    """Whether the call, or the value that is written at `origin`, depends on what device there is."""
    return _is_guarded(program, call) or _is_guarded(program, origin) or _is_revised(program, origin)


def _is_revised(program: Program, origin: ast.AST) -> bool:
    """For `device = "cuda"`, followed by `if not torch.cuda.is_available(): device = "cpu"`."""
    statement = next(parent for parent, _ in program.ancestors(origin) if isinstance(parent, ast.stmt))
    targets = (
        statement.targets
        if isinstance(statement, ast.Assign) and last_name(statement.value) in ("", "device")
        else []
    )
    others = [value for target in targets for value in program.assigned(target)]
    return any(program.parents[value] is not statement and _is_guarded(program, value) for value in others)


def _is_guarded(program: Program, node: ast.AST, depth: int = 0) -> bool:
    for parent, child in program.ancestors(node):
        match parent:
            case ast.If() | ast.IfExp() if child is not parent.test and _asks(program, parent.test):
                return True
            case ast.BoolOp(values=[first, *_]) if child is not first and _asks(program, first):
                return True
            case ast.Try(handlers=handlers) if any(map(_falls_back, handlers)):
                return True
        if _follows_early_return(program, parent, child):
            return True
        if isinstance(parent, Function):
            callers = program.callers(parent) if depth < 3 else []
            return bool(callers) and all(_is_guarded(program, call, depth + 1) for call in callers)
    return False


def _follows_early_return(program: Program, parent: ast.AST, child: ast.AST) -> bool:
    body = getattr(parent, "body", None)
    earlier = body[: body.index(child)] if isinstance(body, list) and child in body else []
    exits = [step for step in earlier if isinstance(step, ast.If) and step.body]
    return any(isinstance(step.body[-1], ast.Return) and _asks(program, step.test) for step in exits)


def _falls_back(handler: ast.ExceptHandler) -> bool:
    """Catching an error only to report it is no guard."""
    words = {node.value if isinstance(node, ast.Constant) else last_name(node) for node in ast.walk(handler)}
    return "cpu" in words or isinstance(handler.body[-1], ast.Pass)


def _asks(program: Program, test: ast.AST) -> bool:
    """Whether a condition depends on the device, directly or through variables and functions."""

    def inputs(node: ast.AST) -> list[ast.AST]:
        return [*ast.iter_child_nodes(node), *program.assigned(node), *program.results(node)]

    return any(map(_is_question, reachable([test], inputs)))


def _is_question(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare) or last_name(node) == "startswith":
        texts = (str(part.value) for part in ast.walk(node) if isinstance(part, ast.Constant))
        return any(map(_ANSWERS.fullmatch, texts))
    return last_name(node) in _QUESTIONS
