"""Tells from a model's source whether it can have `auto_complete_config`, without running it."""

import ast
import warnings
from pathlib import Path

_CLASS = "TritonPythonModel"
_HOOK = b"auto_complete_config"


def may_define_hook(file: Path) -> bool:
    """False only if the source shows that there is none, which saves importing the model twice."""
    try:
        source = file.read_bytes()
        with warnings.catch_warnings(action="ignore"):  # the worker reports those of the user's code
            module = ast.parse(source)
    except (OSError, SyntaxError, ValueError, RecursionError):  # its own Python may yet read it
        return True
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == _CLASS]
    is_plain = len(classes) == 1 and _is_plain(classes[0]) and not _is_rebound(module, classes[0])
    return _HOOK in source or not is_plain


def _is_plain(node: ast.ClassDef) -> bool:
    inherits = any(ast.unparse(base) != "object" for base in node.bases)
    return not (inherits or node.keywords or node.decorator_list)


def _is_rebound(module: ast.Module, definition: ast.ClassDef) -> bool:
    """Whether something after the definition may replace the class or add to it."""
    later = module.body[module.body.index(definition) + 1 :]
    fields = (value for one in later for node in ast.walk(one) for _, value in ast.iter_fields(node))
    return any(value in (_CLASS, "*") for value in fields)
