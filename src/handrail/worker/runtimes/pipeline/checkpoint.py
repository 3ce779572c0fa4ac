"""How a pipeline's checkpoint is loaded: no untrusted code, no random weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits
from handrail.core.specs import Weights
from handrail.engine.budget import check_memory
from handrail.engine.checkpoint_files import StoredTensors, check_remote_code
from handrail.targets.remote_code import refuse_if_untrusted


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    task: str
    device: torch.device
    weights: Weights
    trusts_code: bool
    limits: RequestLimits

    def model_options(self) -> dict[str, Any]:
        options = {"dtype": torch.float32 if self.device.type == "cpu" else "auto", "weights_only": True}
        # A config may name a kernel on the Hub for these, which is remote code.
        kernels = {"attn_implementation": None, "experts_implementation": None}
        return options if self.trusts_code else {**options, **kernels}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The libraries' errors run to pages; this says in a line what to do."""
        try:
            yield
        except HandrailError:
            raise
        except Exception as error:
            refuse_if_untrusted(error)
            cause = str(error).strip().partition("\n")[0].rstrip(". ")
            raise HandrailError(f"{self.folder} cannot be loaded for {self.task}: {cause}.") from error

    def check_files(self, folder: Path) -> None:
        """`folder` holds a transformers model: the checkpoint's own folder, or that of one of its modules."""
        check_remote_code(folder)
        check_memory(folder, "pipeline", self.weights, self.device)
        StoredTensors(folder)  # it names a damaged file, which transformers does not

    def check_trained(self, model: Any, report: Mapping[str, Any]) -> None:
        """transformers would fill in what the files lack at random, and answer with noise."""
        unfit = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        if unfit and all(name.startswith("pooler.") for name in unfit):
            model.pooler = None  # a bare encoder's states do not pass through it
        elif unfit:
            raise HandrailError(
                f"This checkpoint was not trained for {self.task}: "
                f"its weight '{unfit[0]}' is missing, or does not fit config.json."
            )
