"""Arranges for each library to be patched when the user's code imports it."""

import functools
from pathlib import Path
from types import ModuleType

from handrail.core.specs import HandlerSpec, RuntimeSpec, TritonSpec
from handrail.patches.aliases import adjusting, classes_defined_in, patch_on_import, wrap_method
from handrail.patches.compat.devices import DeviceMapper
from handrail.patches.compat.fixes import FixLog
from handrail.patches.compat.generating import default_to_greedy, fill_old_defaults
from handrail.patches.compat.hints import stop_suggesting
from handrail.patches.compat.loading import fit_weights, place_devices
from handrail.patches.compat.processors import put_images_first, takes_images_first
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
    placed = adjusting(place_devices, devices)
    for cls in classes_defined_in(module):
        ancestors = {ancestor.__name__ for ancestor in cls.__mro__}
        if cls.__name__ == "PreTrainedModel" and module.__name__ == "transformers.modeling_utils":
            wrap_method(cls, "from_pretrained", adjusting(fit_weights, fixes))
        if "ProcessorMixin" in ancestors and takes_images_first(cls):
            wrap_method(cls, "__call__", adjusting(put_images_first, fixes))
        if cls.__name__ == "Pipeline":
            wrap_method(cls, "__init__", placed)
            for name in ("__init__", "__call__"):
                wrap_method(cls, name, adjusting(default_to_greedy, fixes))
        if "GenerationMixin" in ancestors:
            wrap_method(cls, "generate", adjusting(fill_old_defaults, fixes))
        wrap_method(cls, "from_pretrained", placed)
        wrap_method(cls, "load_adapter", placed)
    members = vars(module)
    for name in members.keys() & _LOADING_FUNCTIONS.get(module.__name__, ()):
        members[name] = placed(members[name])
