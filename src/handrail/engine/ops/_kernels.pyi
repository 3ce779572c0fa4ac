from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def instruction_sets() -> tuple[str, ...]: ...
def linear(
    instruction_set: int,
    threads: int,
    layout: int,
    inputs: int,
    outputs: int,
    weights: _Array,
    levels: _Array | None,
    bias: _Array | None,
    prologue: int,
    epsilon: float,
    norm_weight: _Array | None,
    norm_bias: _Array | None,
    source: _Array,
    residual: _Array | None,
    result: _Array,
    updates: tuple[tuple[object, int, int], ...],
    /,
) -> None: ...
def attention(
    instruction_set: int,
    threads: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    causal: bool,
    spans: _Array,
    block_table: _Array,
    rotary: _Array | None,
    keys: _Array,
    values: _Array,
    window: int,
    query_norm: _Array | None,
    query_epsilon: float,
    key_norm: _Array | None,
    key_epsilon: float,
    qkv: _Array,
    result: _Array,
    /,
) -> None: ...
