"""A class's name is enough to find it."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"
# In each pair, the first is a name that users' code imports.
FIXED_BY_AN_API = {
    "Model": {"handrail/api.py", "handrail/core/model.py"},
    "Tensor": {"triton_python_backend_utils/_tensors.py", "handrail/core/tensors.py"},
}


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for file in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(file.relative_to(SOURCE)))
    assert {name: set(found) for name, found in files.items() if len(found) > 1} == FIXED_BY_AN_API
