"""The constants that an expression may stand for, followed through variables, attributes and defaults."""

import ast
import itertools
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from handrail.check.machine import Machine
from handrail.check.program import Function, Program, argument, bind, defaults, last_name, parameters

_SAME_VALUE = ("str", "Path", "device", "abspath", "fspath", "int")
_MAX_VALUES = 16
_MAX_CHARACTERS = 4096


@dataclass(frozen=True, slots=True)
class KnownValue:
    value: object  # a type of torch is its dotted name
    origin: ast.AST  # where it is written
    setting: str = ""  # the environment variable that would replace it


class ValueResolver:
    """Gives the values that can be known; an expression may have others."""

    def __init__(self, program: Program, machine: Machine, folder: Path, folder_name: ast.arg | None) -> None:
        self._program = program
        self._machine = machine
        self._folder = folder
        self._folder_name = folder_name  # the constructor's parameter
        self._known: dict[ast.AST, list[KnownValue]] = {}

    def of(self, node: ast.AST | None) -> list[KnownValue]:
        if node is None:
            return []
        if node not in self._known:
            self._known[node] = []  # ends a circle of assignments
            self._known[node] = list(dict.fromkeys(self._evaluate(node)))[:_MAX_VALUES]
        return self._known[node]

    def texts(self, node: ast.AST | None) -> list[tuple[str, KnownValue]]:
        return [(found.value, found) for found in self.of(node) if isinstance(found.value, str)]

    def truth(self, test: ast.expr) -> bool | None:
        """Known only for a question about the device or the model's folder."""
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return None if (inner := self.truth(operand)) is None else not inner
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as sign], comparators=[right]):
                device = left.value if isinstance(left, ast.Attribute) and left.attr == "type" else left
                ours, theirs = ({text for text, _ in self.texts(side)} for side in (device, right))
                if len(ours) == len(theirs) == 1 and ours | theirs <= {"cpu", "cuda"}:
                    return (ours == theirs) is isinstance(sign, ast.Eq)
                return None
        found = self.of(test)
        if len(found) == 1 and (
            found[0].origin is self._folder_name or isinstance(found[0].origin, ast.Call)
        ):
            return bool(found[0].value)
        return None

    def _evaluate(self, node: ast.AST) -> Iterable[KnownValue]:
        match node:
            case ast.Constant(value=value):
                return [KnownValue(value, node)]
            case ast.IfExp(test=test, body=body, orelse=orelse):
                truth = self.truth(test)
                return self._each([body, orelse] if truth is None else [body if truth else orelse])
            case ast.BoolOp(op=ast.Or(), values=options):
                return self._each(options[:1] if self.truth(options[0]) else options)
            case ast.JoinedStr(values=parts):
                return self._joined(parts, "")
            case ast.FormattedValue(value=inner):
                return self.of(inner)
            case ast.BinOp(left=left, op=ast.Add() | ast.Div() as sign, right=right):
                return self._joined([left, right], "" if isinstance(sign, ast.Add) else "/")
            case ast.Subscript(value=holder, slice=key):
                return self._each(self.entries(holder, *(text for text, _ in self.texts(key))))
            case ast.Call():
                return self._result(node)
            case ast.Attribute() | ast.Name() if (name := self._program.dotted(node)).startswith("torch."):
                return [KnownValue(name, node)]
        return [*self._each(self._program.assigned(node)), *self._passed(node)]

    def entries(self, holder: ast.expr, *keys: str) -> list[ast.expr]:
        """What a dictionary, or a variable that holds one, has under these keys."""
        found: list[ast.expr] = []
        for table in (holder, *self._program.assigned(holder)):
            if isinstance(table, ast.Dict):
                pairs = zip(table.keys, table.values, strict=True)
                found += [item for key, item in pairs if isinstance(key, ast.Constant) and key.value in keys]
            elif isinstance(table, ast.Call) and last_name(table) == "dict":
                found += [keyword.value for keyword in table.keywords if keyword.arg in keys]
        return found

    def options(self, call: ast.Call, *names: str) -> list[ast.expr]:
        """Keyword arguments, also those passed with ** or in a pipeline's model_kwargs."""
        found = [keyword.value for keyword in call.keywords if keyword.arg in names]
        tables = [keyword.value for keyword in call.keywords if keyword.arg in (None, "model_kwargs")]
        return found + [entry for table in tables for entry in self.entries(table, *names)]

    def option_texts(self, call: ast.Call, *names: str) -> list[tuple[str, KnownValue]]:
        return [pair for option in self.options(call, *names) for pair in self.texts(option)]

    def turns_on(self, call: ast.Call, *names: str) -> bool:
        """Whether one of these options is given a value that is true."""
        return any(found.value for found in self._each(self.options(call, *names)))

    def _each(self, nodes: Iterable[ast.AST | None]) -> list[KnownValue]:
        return [value for node in nodes for value in self.of(node)]

    def _joined(self, parts: Sequence[ast.expr], separator: str) -> Iterable[KnownValue]:
        for choice in itertools.islice(itertools.product(*map(self.of, parts)), _MAX_VALUES):
            if texts := [str(part.value) for part in choice]:
                text = posixpath.join(*texts) if separator else "".join(texts)
                named = [part for part in choice if isinstance(part.value, str)]
                if named and len(text) <= _MAX_CHARACTERS:
                    yield replace(named[-1], value=text)

    def _result(self, call: ast.Call) -> Iterable[KnownValue]:
        name, dotted = last_name(call), self._program.dotted(call)
        if dotted in ("os.getenv", "os.environ.get"):
            setting = next((text for text, _ in self.texts(argument(call, 0, "key"))), "")
            default = self.of(argument(call, 1, "default"))
            if default and setting in self._machine.variables:
                default = [replace(default[0], value=self._machine.variables[setting])]
            return [replace(value, setting=setting) for value in default]
        if dotted == "torch.cuda.is_available":
            return [KnownValue(self._machine.has_cuda, call)]
        if dotted == "tempfile.gettempdir":
            return [KnownValue("/tmp", call)]
        if dotted in ("os.path.join", "pathlib.Path"):
            return self._joined(call.args, "/")
        if name in _SAME_VALUE:
            return self.of(argument(call, 0))
        if name == "get":
            return self.of(argument(call, 1))
        return self._each(self._program.results(call))

    def _passed(self, node: ast.AST) -> list[KnownValue]:
        """A parameter holds what its callers pass, or its default where one of them passes nothing."""
        function, name = self._program.variable(node) or (None, "")
        if not isinstance(function, Function):
            return []
        listed = (*parameters(function), *function.args.kwonlyargs)
        parameter = next((one for one in listed if one.arg == name), None)
        if parameter is None:
            return []
        if parameter is self._folder_name:
            return [KnownValue(str(self._folder), parameter)]
        default = defaults(function).get(name)
        passed = [bind(call, function).get(name, default) for call in self._program.callers(function)]
        return self._each(passed or [default])
