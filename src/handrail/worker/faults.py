"""The failures of user code after which only a new process can be trusted to serve."""

import re
import sys
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.runtime import Call
from handrail.core.shortages import causes_of, is_out_of_memory, words_of

_GPU_WORDS = re.compile(r"cuda|cublas|cudnn|cufft|cusolver|cusparse|nccl|HIP error", re.IGNORECASE)


def failure_for(error: BaseException, call: Call) -> HandrailError:
    """What the call is to fail with. Its worker is retired first, if need be."""
    if isinstance(error, HandrailError) and error.code is ErrorCode.UNAVAILABLE:
        return error  # such as the engine's under --accelerate, which has got its memory back
    shown = reportable(error)
    if is_out_of_memory(error):
        fault = "ran out of memory"
        call.retire_worker(fault)
    elif not (fault := retire_if_gpu_failed(" ".join(map(words_of, causes_of(error))), call)):
        return shown
    cause = f" {error.message}" if isinstance(error, HandrailError) else ""  # clients match on its words
    return HandrailError(f"The model's worker {fault}, and is being restarted.{cause}", ErrorCode.INTERNAL)


def retire_if_gpu_failed(message: str, call: Call) -> str:
    """Returns the fault, if there is one. The message only says whether to look: CUDA itself is asked."""
    torch: Any = sys.modules.get("torch")
    if torch and _GPU_WORDS.search(message) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            call.retire_worker(fault := "had a fatal CUDA error")
            return fault
    return ""
