"""The constants of `core.specs` are read on both sides of the wire, so each means one thing everywhere."""

import re
from pathlib import Path

import handrail
from handrail.core import specs


def constants(file):
    assigned = re.findall(r"^([A-Z][A-Z_, ]*)[:=]", file.read_text(encoding="utf-8"), re.MULTILINE)
    return {name for names in assigned for name in re.findall(r"\w+", names)}


def test_no_other_module_defines_a_constant_of_the_specs():
    own = Path(specs.__file__)
    names = constants(own)
    others = (file for file in Path(handrail.__file__).parent.rglob("*.py") if file != own)
    assert "LOOKUP" in names
    assert not [file for file in others if constants(file) & names]
