"""Makes a model's stand-in: copies the modules, traces the layers, proves the result, packs the weights."""

from math import inf
from typing import Any, cast

import torch

from handrail.core.errors import HandrailError
from handrail.engine.encoders.proof import prove_answer, prove_texts, run_examples
from handrail.engine.encoders.stack import LayerStack, refuse
from handrail.engine.encoders.stand_in import copy_modules, exchange_products, find_layers
from handrail.engine.encoders.texts import TextCall
from handrail.engine.encoders.tracing import StackTracer
from handrail.engine.models.lowering.graph import LoweringError
from handrail.engine.ops.interface import Ops, Role
from handrail.engine.ops.native import NativeOps

_MOST_EXACT_WEIGHTS = 2**23  # of a matrix around the layers; only one that scores a vocabulary has more


@torch.inference_mode()
def build_parts(model: Any, ops: Ops) -> tuple[Any, list[LayerStack], TextCall | None]:
    try:
        stand_in = copy_modules(model)
        tracers = [StackTracer(layers, cast(NativeOps, ops)) for layers in find_layers(stand_in)]
        if not tracers:
            raise LoweringError("has no layers with attention")
        examples = run_examples(model)
        stand_in(**examples[0].arguments)
        stacks = [one.finish(is_eager=model.config._attn_implementation == "eager") for one in tracers]
        exchange_products(stand_in, ops, Role.ROUTER, _MOST_EXACT_WEIGHTS)
        for arguments, expected in examples:
            prove_answer(stand_in(**arguments), expected)
        is_text = "pixel_values" not in examples[0].arguments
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
