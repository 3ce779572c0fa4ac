"""Writes a value as JSON, byte for byte as Inference Endpoints does wherever that succeeds.

There it is orjson 3.11.3, which the tests compare with; the handler's environment may have another or none.
NumPy, torch and Pillow are never imported: a value of theirs means that the handler has imported them.
"""

import base64
import dataclasses
import datetime
import enum
import json
import math
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from handrail.core.records import Buffer
from handrail.worker.runtimes.handler.images import is_image, save_image

_write_string = json.JSONEncoder(ensure_ascii=False).encode


def write_json(value: Any) -> str:
    if isinstance(value, str):
        return _write_string(value)
    if isinstance(value, float):
        return _write_double(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, dict):
        return _write_object(dict.items(value))  # as orjson, which does not see a subclass's own order
    if isinstance(value, list | tuple):
        return f"[{','.join(map(write_json, value))}]"
    return _write_other(value)


def _write_other(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return write_json(value.value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _write_object(pair for pair in _attributes(value) if not pair[0].startswith("_"))
    if isinstance(value, Mapping):
        return _write_object(value.items())
    if isinstance(value, datetime.date | datetime.time):
        return f'"{_iso_8601(value)}"'
    if isinstance(value, uuid.UUID):
        return f'"{value}"'
    if is_image(value):
        value = save_image(value, "PNG")
    if isinstance(value, Buffer):
        return f'"{base64.b64encode(bytes(value)).decode()}"'
    if hasattr(value, "tolist"):
        return _write_array(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _write_object(pairs: Iterable[tuple[Any, Any]]) -> str:
    return "{" + ",".join([f"{_write_key(key)}:{write_json(value)}" for key, value in pairs]) + "}"


def _write_key(key: Any) -> str:
    text = write_json(key)
    if text[0] in "[{":
        raise TypeError(f"it holds a key of type {type(key).__name__}")
    return text if text[0] == '"' else f'"{text}"'


def _attributes(instance: Any) -> Iterable[tuple[str, Any]]:
    """Those set after construction count too."""
    if hasattr(instance, "__dict__") and not hasattr(instance, "__slots__"):
        return list(vars(instance).items())
    return [(field.name, getattr(instance, field.name)) for field in dataclasses.fields(instance)]


def _iso_8601(moment: datetime.date | datetime.time) -> str:
    if not isinstance(moment, datetime.datetime):
        return moment.isoformat()
    # The base class's form, as pandas adds nanoseconds; and an offset in whole minutes.
    local = datetime.datetime.combine(moment.date(), moment.time()).isoformat()
    if (offset := moment.utcoffset()) is None:
        return local
    hours, minutes = divmod((abs(offset).seconds + 30) // 60, 60)
    return f"{local}{'-' if offset.days < 0 else '+'}{hours:02}:{minutes:02}"


def _write_array(array: Any) -> str:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and torch and isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        if array.is_floating_point() and array.dtype != torch.float64:
            array = array.float().numpy()
    if numpy and isinstance(array, numpy.ndarray | numpy.generic):
        if array.dtype.kind == "M":
            array = array.astype("datetime64[us]")
        elif array.dtype.kind == "f" and array.dtype.itemsize <= 4:
            # Through text, so that a float32 keeps its shortest form: 0.1 and not 0.10000000149.
            return _write_nested(array.astype("float32").astype(str).astype(float).tolist(), _write_single)
        elif array.dtype.kind == "f":
            return _write_nested(array.astype(float, copy=False).tolist(), _write_double)
    return write_json(array.tolist())


def _write_nested(values: Any, write_number: Callable[[float], str]) -> str:
    if values is None:  # an entry that is masked
        return "null"
    if not isinstance(values, list):
        return write_number(values)
    return f"[{','.join([_write_nested(value, write_number) for value in values])}]"


def _write_double(number: float) -> str:
    return float.__repr__(number) if 1e-4 <= abs(number) < 1e16 else _write_extreme(number, smallest_plain=-5)


def _write_single(number: float) -> str:
    return repr(number) if 1e-4 <= abs(number) < 1e13 else _write_extreme(number, smallest_plain=-6)


def _write_extreme(number: float, smallest_plain: int) -> str:
    """Python's digits in orjson's layout: a bare exponent, and none down to 10 ** smallest_plain."""
    if not math.isfinite(number):
        return "null"
    if not number:
        return float.__repr__(number)
    mantissa, _, power = repr(math.fabs(number)).partition("e")
    exponent = int(power) if power else mantissa.index(".") - 1
    sign, digits = "-" if number < 0 else "", mantissa.replace(".", "").rstrip("0")
    if smallest_plain <= exponent < 0:
        return f"{sign}0.{'0' * (-exponent - 1)}{digits}"
    return f"{sign}{digits[0]}.{digits[1:]}".rstrip(".") + f"e{exponent}"
