"""The parameters of a request or a response: a model gives a dict, and reads JSON text."""

import json

from handrail.core.requests import Parameters
from triton_python_backend_utils._errors import TritonModelException

as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def checked_parameters(parameters: Parameters | None) -> Parameters:
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise TritonModelException(f"Expect a dict of parameters, got {type(parameters)}")
    for name, value in parameters.items():
        if not isinstance(name, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found type {type(name)}")
        if not isinstance(value, str | int | float):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)} for {name!r}"
            )
    return dict(parameters)
