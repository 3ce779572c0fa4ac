"""The parameters of a request or a response: a model gives a dict, and reads JSON text."""

import json

from handrail.core.requests import Parameters
from triton_python_backend_utils._errors import TritonModelException

as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def checked_parameters(parameters: Parameters | None) -> Parameters:
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise TritonModelException(f"Parameters must be a dict, not {type(parameters).__name__}.")
    for name, value in parameters.items():
        if not (isinstance(name, str) and isinstance(value, str | int | float)):
            raise TritonModelException(f"The parameter {name!r} must map a str to a str, number or bool.")
    return dict(parameters)
