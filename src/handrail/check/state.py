"""What one request leaves where another can reach it: files with fixed names, `self` and globals."""

import ast
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import Function, argument, arguments, last_name, receiver_of

_TEMPORARY = re.compile(r"(?:^|\s)((?:/tmp|/var/tmp|/dev/shm)/\S+)")
_SAVING_CALLS = {"save": 0, "savefig": 0, "imwrite": 0, "to_csv": 0, "export": 0, "urlretrieve": 1}
_HARMLESS_CALLS = {"Path", "join", "makedirs", "mkdir", "exists", "print", "debug", "info", "from_pretrained"}


def find_fixed_paths(analysis: CodeAnalysis) -> Iterator[Finding]:
    """Only while answering: a file that is made once, at load, holds nobody's data."""
    program, values = analysis.program, analysis.values
    places: dict[str, ast.AST] = {}
    for call in program.nodes(ast.Call, analysis.flow.functions):
        for path, found in values.texts(written_path(analysis, call)):
            if not (path.startswith("/dev/") and not path.startswith("/dev/shm/")):
                places.setdefault(path, found.origin)
        if last_name(call) in _HARMLESS_CALLS or _is_reading(analysis, call):
            continue
        # Any library or command may write the file, so one with such a name is enough.
        given = arguments(call)
        given += [item for node in given if isinstance(node, ast.List | ast.Tuple) for item in node.elts]
        for text, found in (pair for node in given for pair in values.texts(node)):
            for path in _TEMPORARY.findall(text):
                if PurePosixPath(path).suffix and not path.startswith(f"{analysis.code.folder}/"):
                    places.setdefault(path, found.origin)
    for path, origin in places.items():
        problem = f"Every request uses the file '{path}', so two at once could swap their users' data."
        remedy = "Use tempfile.NamedTemporaryFile(); until then, keep to one call at a time"
        remedy += " in each /tmp." if path.startswith("/tmp/") else ", in one worker."
        yield program.finding(origin, Kind.FIXED_PATH, Severity.WARNING, problem, remedy)


def open_modes(analysis: CodeAnalysis, call: ast.Call) -> str:
    position = 1 if isinstance(call.func, ast.Name) or len(call.args) > 1 else 0
    texts = analysis.values.texts(argument(call, position, "mode"))
    return "".join(text for text, _ in texts if re.fullmatch("[rwxabt+]+", text))


def _is_reading(analysis: CodeAnalysis, call: ast.Call) -> bool:
    return last_name(call) in ("load", "open") and not set("wx+") & set(open_modes(analysis, call))


def written_path(analysis: CodeAnalysis, call: ast.Call) -> ast.expr | None:
    name, receiver = last_name(call), receiver_of(call)
    if name == "open" and not _is_reading(analysis, call):
        return receiver if receiver and len(call.args) < 2 else argument(call, 0, "file")
    if name in ("write_bytes", "write_text"):
        return receiver
    if analysis.program.dotted(call) == "soundfile.write":
        return argument(call, 0, "file")
    position = 1 if analysis.program.dotted(call) == "torch.save" else _SAVING_CALLS.get(name)
    return None if position is None else argument(call, position)


def find_shared_state(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, flow = analysis.program, analysis.flow
    told: set[str] = set()
    for node in program.nodes(ast.AST, flow.functions):
        for target, source in flow.writes(node):
            holder = _shared_holder(analysis, target)
            if not holder or (name := ast.unparse(holder)) in told:
                continue
            keys = [part.slice for part in ast.walk(target) if isinstance(part, ast.Subscript)]
            if any(map(flow.carries_request, (source, *keys))) or _is_chosen_by_request(analysis, node, name):
                told.add(name)
                place = name if name.startswith(("self", "cls")) else f"the global {name}"
                problem = f"A request's data is kept in {place}, where the next request can see it."
                remedy = "Keep it in a local variable, unless it is meant to be shared."
                located = node if hasattr(node, "lineno") else target
                yield program.finding(located, Kind.SHARED_STATE, Severity.WARNING, problem, remedy)


def _shared_holder(analysis: CodeAnalysis, target: ast.expr) -> ast.expr | None:
    """The long-lived variable that a write to `target` changes."""
    program = analysis.program
    holder = analysis.flow.holder(target)
    if not (variable := program.variable(holder)):
        return None
    scope, name = variable
    if scope is None or name == "self":
        return holder if _outlives_request(analysis, holder) else None
    if isinstance(scope, ast.Module):
        # np.append and torch.add are not writes to a global.
        is_data = variable in program.assignments or isinstance(getattr(target, "ctx", None), ast.Store)
        return holder if is_data else None
    # A local name for a shared object matters only when that object is changed in place.
    for value in program.assigned(holder) if holder is not target else ():
        origin = program.variable(value)
        if origin and not isinstance(origin[0], Function):
            return _shared_holder(analysis, value)
    return None


def _outlives_request(analysis: CodeAnalysis, node: ast.AST) -> bool:
    """False for the `self` of an object that each request makes for itself."""
    program = analysis.program
    owner = next((parent for parent, _ in program.ancestors(node) if isinstance(parent, ast.ClassDef)), None)
    makers = [call for call in program.nodes(ast.Call) if owner and last_name(call) == owner.name]
    return not (makers and all(program.scope(call) in analysis.flow.functions for call in makers))


def _is_chosen_by_request(analysis: CodeAnalysis, node: ast.AST, name: str) -> bool:
    """A constant set under a test of the request. Counting requests and loading on first use are not that."""
    tests = [parent.test for parent, _ in analysis.program.ancestors(node) if isinstance(parent, ast.If)]
    if isinstance(node, ast.AugAssign) or any(name in ast.unparse(test) for test in tests):
        return False
    return any(map(analysis.flow.carries_request, tests))
