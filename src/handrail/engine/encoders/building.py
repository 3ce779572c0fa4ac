"""Makes a model's stand-in: copies the modules, traces the layers, proves the result, packs the weights."""

from collections.abc import Mapping
from math import inf
from typing import Any, cast

import torch

from handrail.core.errors import HandrailError
from handrail.engine.encoders.proof import prove_answer, prove_texts, run_example
from handrail.engine.encoders.stack import LayerStack, refuse
from handrail.engine.encoders.stand_in import copy_modules, exchange_products, find_layers
from handrail.engine.encoders.texts import TextCall
from handrail.engine.encoders.tracing import StackTracer
from handrail.engine.models.lowering.graph import LoweringError
from handrail.engine.ops.interface import Ops, Role
from handrail.engine.ops.native import NativeOps

_MOST_EXACT_WEIGHTS = 2**23  # of a matrix around the layers; only one that scores a vocabulary has more


@torch.inference_mode()
def build_parts(
    model: Any, ops: Ops, example: Mapping[str, Any] | None
) -> tuple[Any, list[LayerStack], TextCall | None]:
    try:
        stand_in = copy_modules(model)
        tracers = [StackTracer(layers, cast(NativeOps, ops)) for layers in find_layers(stand_in)]
        if not tracers:
            raise LoweringError("has no layers with attention")
        example, expected = run_example(model, example)
        stand_in(**example)
        stacks = [one.finish() for one in tracers]
        exchange_products(stand_in, ops, Role.ROUTER, _MOST_EXACT_WEIGHTS)
        prove_answer(stand_in(**example), expected)
        is_text = example.keys() <= {"input_ids", "token_type_ids", "attention_mask"}
        text_call = prove_texts(model.base_model, stand_in.base_model, stacks) if is_text else None
    except (HandrailError, MemoryError):
        raise
    except Exception as error:  # a model's own code may meet a stand-in with any error
        reason = error if isinstance(error, LoweringError) else f"cannot be traced ({type(error).__name__})"
        raise refuse(reason) from error
    exchange_products(stand_in, ops, Role.OUTPUT, inf)
    for stack in stacks:
        stack.program = stack.program.pack()
    return stand_in, stacks, text_call
