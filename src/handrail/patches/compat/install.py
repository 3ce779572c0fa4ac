"""Arranges for each library to be patched when the user's code imports it."""

import functools
from pathlib import Path
from types import ModuleType

from handrail.core.specs import HandlerSpec, RuntimeSpec, TritonSpec
from handrail.patches.aliases import classes_defined_in, patch_on_import, wrap_method
from handrail.patches.compat.devices import DeviceMapper
from handrail.patches.compat.fixes import FixLog
from handrail.patches.compat.generating import with_greedy_default, with_old_defaults
from handrail.patches.compat.hints import stop_suggesting
from handrail.patches.compat.loading import with_devices, with_fitting_weights
from handrail.patches.compat.processors import with_either_order
from handrail.patches.compat.torch_calls import patch_torch
from handrail.patches.compat.torch_cuda import patch_cuda_module

_LOADING_PACKAGES = ("accelerate", "diffusers", "peft", "transformers")
_LOADING_FUNCTIONS = {
    "accelerate.big_modeling": ("dispatch_model", "load_checkpoint_and_dispatch"),
    "transformers.pipelines": ("pipeline",),
}


def install_compat(spec: RuntimeSpec) -> None:
    """Only a user's code needs it, so a checkpoint served beside a handler is left alone."""
    if not isinstance(spec, HandlerSpec | TritonSpec):
        return
    stop_suggesting()
    fixes = FixLog(Path(spec.model_folder))
    devices = DeviceMapper(fixes)
    patch_on_import(["torch"], functools.partial(_patch_torch, devices=devices))
    patch_on_import(_LOADING_PACKAGES, functools.partial(_patch_loaders, fixes=fixes, devices=devices))


def _patch_torch(module: ModuleType, devices: DeviceMapper) -> None:
    # The package itself finishes last, with all that it imports in place.
    if module.__name__ == "torch" and devices.find_stand_in(module):
        patch_torch(module, devices)
        patch_cuda_module(module, devices)


def _patch_loaders(module: ModuleType, fixes: FixLog, devices: DeviceMapper) -> None:
    placed = functools.partial(with_devices, devices=devices)
    for cls in classes_defined_in(module):
        ancestors = {ancestor.__name__ for ancestor in cls.__mro__}
        if cls.__name__ == "PreTrainedModel" and module.__name__ == "transformers.modeling_utils":
            wrap_method(cls, "from_pretrained", functools.partial(with_fitting_weights, fixes=fixes))
        if "ProcessorMixin" in ancestors:
            wrap_method(cls, "__call__", functools.partial(with_either_order, fixes=fixes))
        if cls.__name__ == "Pipeline":
            wrap_method(cls, "__init__", placed)
            for name in ("__init__", "__call__"):
                wrap_method(cls, name, functools.partial(with_greedy_default, fixes=fixes))
        if "GenerationMixin" in ancestors:
            wrap_method(cls, "generate", functools.partial(with_old_defaults, fixes=fixes))
        wrap_method(cls, "from_pretrained", placed)
        wrap_method(cls, "load_adapter", placed)
    members = vars(module)
    for name in members.keys() & _LOADING_FUNCTIONS.get(module.__name__, ()):
        members[name] = placed(members[name])
