"""Every change to something that outlives the request: an assignment, or a call that works in place."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.program import Function, argument, last_name, receiver_of

_ADAPTER_METHODS = re.compile(
    r"(set|load|add|add_weighted|delete|enable|disable|merge|unmerge|set_active)_adapter(s|_layers)?"
    r"|merge_and_unload|hotswap_adapter|(un)?load_lora_weights|(un)?fuse_lora|(en|dis)able_lora"
)
# These change the model that they are given, although some return another.
_ADAPTER_FUNCTIONS = re.compile(
    r"peft\.(\w+\.)*(Peft\w*Model\w*(\.from_pretrained)?|get_peft_model|inject_adapter_in_model"
    r"|set_peft_model_state_dict|rescale_adapter_scale)"
)
_LAYER_METHODS = (
    "merge",
    "unmerge",
    "unload",
    "set_scale",
    "scale_layer",
)  # an adapter's, on a shared object
_FILLING = ("append", "extend", "insert", "add", "update", "setdefault", "put", "__setitem__")
_IN_PLACE = re.compile(
    r"append(left)?|extend(left)?|insert|remove|discard|pop(left|item)?|clear|update|setdefault|sort|reverse"
    r"|put(_nowait)?|get_nowait|write(lines)?|truncate|seek|fill|move_to_end|load_state_dict|train"
    r"|(add|set|reset|register|enable|disable|resize)(_\w+)?|[a-z]\w*_|__(set|del)(attr|item)__|__i\w+__"
)
# Called for their effect, which no request reads back. Locks have a rule of their own.
_HARMLESS = re.compile(
    r"debug|info|warn(ing)?|error|exception|critical|log(_\w+)?|flush|inc|dec|increment|observe|eval|generate"
    r"|acquire|release|notify(_all)?|wait|mkdir|validate\w*|submit"
)
_CHANGING_FIRST = {
    *("setattr", "delattr", "next", "random.shuffle", "numpy.copyto", "bisect.insort", "operator.setitem"),
    *("heapq.heappush", "heapq.heappop", "heapq.heapify", "object.__setattr__"),
}
_PROCESS_WIDE = re.compile(
    r"os\.(chdir|putenv|unsetenv)|contextlib\.(chdir|redirect_std\w+)|torch\.set_default_\w+|(\w+\.)?mock\.patch.*"
    r"|(os\.environ|sys\.(path|modules))\.(update|setdefault|pop|clear|append|insert|extend|remove)"
)


@dataclass(frozen=True, slots=True)
class StateChange:
    node: ast.expr  # where it is written
    changed: ast.expr
    is_adapter_switch: bool = False


def find_changes(analysis: HazardAnalysis, nodes: Iterable[ast.AST]) -> Iterator[StateChange]:
    for node in nodes:
        if isinstance(node, ast.Call):
            yield from _by_call(analysis, node)
        elif isinstance(node, ast.Attribute) and is_kept_method(analysis, node):
            yield from [StateChange(node, node.value)] if analysis.sharing.is_shared(node.value) else ()
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and _is_written(analysis, node):
            yield StateChange(node, node)


def is_kept_method(analysis: HazardAnalysis, node: ast.Attribute) -> bool:
    """`seen.append`, not called here but handed on to be called from anywhere."""
    is_called = getattr(analysis.program.parents[node], "func", None) is node
    is_changing = node.attr in _FILLING or bool(_ADAPTER_METHODS.fullmatch(node.attr))
    is_foreign = not (
        analysis.phases.named(node) or analysis.program.is_library(node) or analysis.program.assigned(node)
    )
    return is_changing and is_foreign and not is_called


def _is_written(analysis: HazardAnalysis, target: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    if isinstance(target.ctx, ast.Load):
        return False
    program, statement = analysis.program, analysis.program.parents[target]
    if isinstance(statement, ast.AnnAssign) and not statement.value:
        return False
    if isinstance(statement, ast.AugAssign) and analysis.sharing.is_shared(target):
        # Adding a number or a string makes a new object, except to an array.
        origins = (origin for value in program.assigned(target) for origin in program.assigned(value))
        is_array = any(program.dotted(origin).startswith(("torch.", "numpy.")) for origin in origins)
        if is_array or not analysis.sharing.is_immutable(statement.value):
            return True
    if not isinstance(target, ast.Name):
        return analysis.sharing.is_shared(target.value)
    owner, _ = program.variable(target) or (None, "")
    is_local = owner in (None, program.scope(target))
    return not is_local and (not isinstance(owner, Function) or analysis.sharing.is_shared(target))


def _by_call(analysis: HazardAnalysis, call: ast.Call) -> Iterator[StateChange]:
    program, sharing = analysis.program, analysis.sharing
    name, callee, receiver = last_name(call), call.func, receiver_of(call)
    is_ours = bool(analysis.phases.named(callee)) and (receiver is None or _is_own_object(analysis, receiver))
    if _ADAPTER_METHODS.fullmatch(name) and not is_ours:
        yield StateChange(call, receiver or callee, is_adapter_switch=True)
    elif _PROCESS_WIDE.fullmatch(dotted := program.dotted(call)):
        yield StateChange(call, receiver if receiver and dotted.count(".") > 1 else callee)
    elif _ADAPTER_FUNCTIONS.fullmatch(dotted):
        if (model := argument(call, 0, "model")) and sharing.is_shared(model):
            yield StateChange(call, model, is_adapter_switch=True)
    elif _changes_first(dotted) and call.args and sharing.is_shared(call.args[0]):
        yield StateChange(call, call.args[0])
    elif (sink := argument(call, 1 if name == "dump" else None, "out", "file")) and sharing.is_shared(sink):
        yield from () if program.is_library(sink) or name == "open" else [StateChange(call, sink)]
    elif receiver and not (is_ours or program.is_library(receiver)) and sharing.is_shared(receiver):
        is_for_effect = isinstance(program.parents[call], ast.Expr) and not _HARMLESS.fullmatch(name)
        is_callable = bool(program.assigned(callee)) and not _IN_PLACE.fullmatch(name)  # self.pipe(...)
        if name in _LAYER_METHODS:
            yield StateChange(call, receiver, is_adapter_switch=True)
        elif (is_for_effect and not is_callable) or _IN_PLACE.fullmatch(name):
            yield StateChange(call, receiver)


def _changes_first(dotted: str) -> bool:
    return dotted in _CHANGING_FIRST or (dotted.startswith("torch.") and dotted.endswith("_"))


def _is_own_object(analysis: HazardAnalysis, node: ast.expr) -> bool:
    """Whether its methods are the model's own code, which is read in its turn."""
    if last_name(node) in ("self", "cls", "super") or analysis.phases.named(node):
        return True
    values = [one for one in analysis.program.assigned(node) if not isinstance(one, ast.Constant)]
    is_module = isinstance(node, ast.Name) and not values and not analysis.program.is_library(node)
    made = (isinstance(one, ast.Call) and analysis.phases.named(one.func) for one in values)
    return is_module or (bool(values) and all(made))
