"""The config that a model's code suggests."""

import ast
from collections import defaultdict

from handrail.check.program import last_name
from handrail.check.subject import Subject
from handrail.check.triton.making import sketch_output
from handrail.check.triton.reading import sketch_input
from handrail.check.triton.rules import returned_responses
from handrail.check.triton.tensors import Use, find_inputs, find_outputs
from handrail.triton.draft import Sketch


def sketch_model(subject: Subject) -> Sketch:
    inputs, outputs = find_inputs(subject), find_outputs(subject)
    called = {last_name(call) for call in subject.program.nodes(ast.Call)}
    is_unnamed = {
        "input": "inputs" in called or any(use.name is None for use in inputs),
        "output": "output_tensors" in called or any(use.name is None for use in outputs),
    }
    return Sketch(
        tuple(sketch_input(subject, name, uses) for name, uses in _by_name(inputs).items()),
        tuple(sketch_output(subject, name, uses) for name, uses in _by_name(outputs).items()),
        is_decoupled="get_response_sender" in called and not returned_responses(subject),
        unnamed_roles=tuple(role for role in is_unnamed if is_unnamed[role]),
    )


def _by_name(uses: list[Use]) -> dict[str, list[Use]]:
    found = defaultdict(list)
    for use in uses:
        if use.name:
            found[use.name].append(use)
    return found
