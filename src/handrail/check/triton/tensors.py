"""The tensors that a model's code reads and makes, by name, also through functions of its own."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from handrail.check.analysis import CodeAnalysis
from handrail.check.program import Program, argument, last_name, reachable
from handrail.check.triton.api import api_calls


@dataclass(frozen=True, slots=True)
class TensorUse:
    name: str | None  # None: worked out at run time
    calls: tuple[ast.Call, ...]  # that of the API, then those of each function that handed the name down
    is_literal: bool = False

    @property
    def site(self) -> ast.Call:
        return self.calls[-1]


def find_inputs(analysis: CodeAnalysis) -> list[TensorUse]:
    calls = api_calls(analysis.program, "get_input_tensor_by_name")
    return _in_order(use for call in calls for use in _uses(analysis, argument(call, 1, "name"), (call,)))


def find_outputs(analysis: CodeAnalysis) -> list[TensorUse]:
    """Leaves out the tensors that are made for a call to another model."""
    program = analysis.program
    calls = api_calls(program, "Tensor", "Tensor.from_dlpack")
    made = _in_order(use for call in calls for use in _uses(analysis, argument(call, 0, "name"), (call,)))
    if not (requests := api_calls(program, "InferenceRequest")):
        return made
    given = [argument(call, 0, "output_tensors") for call in api_calls(program, "InferenceResponse")]
    answered = _feeding(program, filter(None, given), {*requests, *(use.site for use in made)})
    return [use for use in made if not answered.isdisjoint(use.calls)]


def find_callees(analysis: CodeAnalysis) -> list[TensorUse]:
    """The names of the models that it calls."""
    calls = api_calls(analysis.program, "InferenceRequest")
    return [use for call in calls for use in _uses(analysis, argument(call, 4, "model_name"), (call,))]


def _in_order(uses: Iterable[TensorUse]) -> list[TensorUse]:
    return sorted(uses, key=lambda use: (use.site.lineno, use.site.col_offset))


def _uses(analysis: CodeAnalysis, name: ast.expr | None, calls: tuple[ast.Call, ...]) -> Iterator[TensorUse]:
    if name and (callers := analysis.program.passed(name)):
        for call, value in callers:
            yield from () if call in calls else _uses(analysis, value, (*calls, call))
        return
    options = [name, *_looped_over(analysis.program, name)] if name else []
    texts = [text for option in options for text, _ in analysis.values.texts(option) if text]
    yield from (TensorUse(text, calls, isinstance(name, ast.Constant)) for text in dict.fromkeys(texts))
    yield from () if texts else [TensorUse(None, calls)]


def _looped_over(program: Program, name: ast.expr) -> Iterator[ast.expr]:
    for parent, _ in program.ancestors(name):
        for loop in [parent] if isinstance(parent, ast.For) else getattr(parent, "generators", ()):
            if isinstance(name, ast.Name) and last_name(loop.target) == name.id:
                lists = (loop.iter, *program.assigned(loop.iter))
                yield from (item for one in lists for item in getattr(one, "elts", ()))


def _feeding(program: Program, starts: Iterable[ast.AST], ends: set[ast.Call]) -> set[ast.AST]:
    """Every node whose value may end up in one of `starts`, without looking inside the `ends`."""

    def inputs(node: ast.AST) -> list[ast.AST]:
        results = program.results(node) if isinstance(node, ast.Call) else []
        return [] if node in ends else [*ast.iter_child_nodes(node), *program.stored(node), *results]

    return set(reachable(starts, inputs))
