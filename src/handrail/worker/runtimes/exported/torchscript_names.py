"""Triton's rules for which argument of `forward` an input is, and which of its results an output is."""

import re
from collections.abc import Sequence

from handrail.core.errors import HandrailError

_INDEXED = re.compile(r".*?__([0-9]{1,9})", re.DOTALL)


def place_inputs(declared: Sequence[str], added: Sequence[str], arguments: Sequence[str]) -> dict[str, str]:
    """Each input's argument. `added` are the server's own: controls, states and batch inputs."""
    names = [*declared, *added]
    if set(declared) <= set(arguments):
        places = {name: arguments.index(name) for name in names if name in arguments}
        places |= _positions(declared, [name for name in added if name not in places], places)
    else:
        places = _positions(declared, added, {})
    by_argument: dict[str, str] = {}
    for name in names:
        if places[name] >= len(arguments):
            raise HandrailError(
                f"the input '{name}' would be argument {places[name]} of forward({', '.join(arguments)}), "
                "counting from 0"
            )
        if (other := by_argument.setdefault(argument := arguments[places[name]], name)) != name:
            raise HandrailError(
                f"the inputs '{other}' and '{name}' are both the argument {argument} of forward"
            )
    return {name: argument for argument, name in by_argument.items()}


def place_outputs(declared: Sequence[str], added: Sequence[str]) -> dict[str, int]:
    """Each output's position among the results. `added` are the states."""
    return _positions(declared, added, {})


def _positions(declared: Sequence[str], added: Sequence[str], known: dict[str, int]) -> dict[str, int]:
    """NAME__N is the Nth. Unless all that are declared have that form, they go by the config's order."""
    are_indexed = all(map(_INDEXED.fullmatch, declared))
    places = {}
    for position, name in enumerate([*declared, *added]):
        indexed = _INDEXED.fullmatch(name) if are_indexed or name in added else None
        places[name] = int(indexed[1]) if indexed else position
    return places | known
