"""The config that a model's code suggests."""

import ast
from collections import defaultdict

from handrail.check.analysis import CodeAnalysis
from handrail.check.program import last_name
from handrail.check.triton.inputs import infer_input
from handrail.check.triton.outputs import infer_output
from handrail.check.triton.rules import returned_responses
from handrail.check.triton.tensors import TensorUse, find_inputs, find_outputs
from handrail.triton.config_draft import InferredConfig


def infer_config(analysis: CodeAnalysis) -> InferredConfig:
    inputs, outputs = find_inputs(analysis), find_outputs(analysis)
    called = {last_name(call) for call in analysis.program.nodes(ast.Call)}
    is_unnamed = {
        "input": "inputs" in called or any(use.name is None for use in inputs),
        "output": "output_tensors" in called or any(use.name is None for use in outputs),
    }
    return InferredConfig(
        tuple(infer_input(analysis, name, uses) for name, uses in _by_name(inputs).items()),
        tuple(infer_output(analysis, name, uses) for name, uses in _by_name(outputs).items()),
        is_decoupled="get_response_sender" in called and not returned_responses(analysis),
        unnamed_roles=tuple(role for role in is_unnamed if is_unnamed[role]),
    )


def _by_name(uses: list[TensorUse]) -> dict[str, list[TensorUse]]:
    found = defaultdict(list)
    for use in uses:
        if use.name:
            found[use.name].append(use)
    return found
