"""`--alias`: a Hub id that is written into the user's code loads from a folder instead.

The libraries are patched as they are imported, so that code which never uses them does not pay for them.
`--compat` patches through the same import hook.
"""

import functools
import inspect
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

_PACKAGES = {"diffusers", "huggingface_hub", "peft", "transformers"}
_LOADING_METHODS = ("from_pretrained", "load_adapter")
# Each of these takes a folder wherever it takes a Hub id.
_LOADING_FUNCTIONS = {"transformers.pipelines": "pipeline", "transformers.utils.hub": "cached_files"}

_T = TypeVar("_T")
Aliases = dict[str, str]
Function = Callable[..., Any]
Wrap = Callable[[Function], Function]
Patch = Callable[[ModuleType], None]


def install_aliases(aliases: Aliases) -> None:
    if aliases:
        patch_on_import(_PACKAGES, functools.partial(_patch, aliases=aliases))


def patch_on_import(packages: Collection[str], patch: Patch) -> None:
    """Give `patch` each module of these packages after it has run, and before its importer sees it."""
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _PatchingFinder)), None)
    if finder is None:
        # Just ahead of the finder that it stands in for, so that every other import hook keeps its turn.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _PatchingFinder())
    for package in packages:
        finder.patches.setdefault(package, []).append(patch)


def classes_defined_in(module: ModuleType) -> list[type]:
    # Not isinstance(), which would wake a library's lazy objects by asking for their __class__.
    classes = [member for member in list(vars(module).values()) if issubclass(type(member), type)]
    return [cls for cls in classes if vars(cls).get("__module__") == module.__name__]


def wrap_method(cls: type, name: str, wrap: Wrap) -> None:
    """Does nothing to a class that only inherits the method."""
    method = vars(cls).get(name)
    if isinstance(method, classmethod):
        setattr(cls, name, classmethod(wrap(method.__func__)))
    elif inspect.isfunction(method):
        setattr(cls, name, wrap(method))


def adjusting(adjust: Callable[[list[Any], dict[str, Any], _T], None], context: _T) -> Wrap:
    """Before each call, `adjust` may edit its positional and its named arguments in place."""

    def wrap(function: Function) -> Function:
        @functools.wraps(function)
        def adjusted(*args: Any, **kwargs: Any) -> Any:
            adjust(positional := list(args), kwargs, context)
            return function(*positional, **kwargs)

        return adjusted

    return wrap


def _patch(module: ModuleType, aliases: Aliases) -> None:
    members, with_folders = vars(module), adjusting(_use_folders, aliases)
    for cls in classes_defined_in(module):
        for method in _LOADING_METHODS:
            wrap_method(cls, method, with_folders)
    if (name := _LOADING_FUNCTIONS.get(module.__name__)) in members:
        members[name] = with_folders(members[name])
    for name in ("hf_hub_download", "snapshot_download"):
        if name in members and members[name].__module__ == module.__name__:
            members[name] = _without_download(members[name], aliases)


def _use_folders(args: list[Any], kwargs: dict[str, Any], aliases: Aliases) -> None:
    def swap(value: object) -> object:
        return aliases.get(value, value) if isinstance(value, str) else value

    args[:] = map(swap, args)
    kwargs.update({name: swap(value) for name, value in kwargs.items()})


def _without_download(download: Function, aliases: Aliases) -> Function:
    @functools.wraps(download)
    def redirected(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if repo_id not in aliases:
            return download(repo_id, *args, **kwargs)
        from huggingface_hub.errors import LocalEntryNotFoundError

        file = Path(kwargs.get("subfolder") or "", args[0] if args else kwargs.get("filename", ""))
        source = aliases[repo_id] / file
        if not source.exists():
            raise LocalEntryNotFoundError(f"{aliases[repo_id]}, the alias of {repo_id}, has no {file}.")
        return str(_copy(source, Path(kwargs["local_dir"], file)) if kwargs.get("local_dir") else source)

    return redirected


def _copy(source: Path, destination: Path) -> Path:
    if destination.resolve() == source.resolve():
        return destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        return Path(shutil.copytree(source, destination, dirs_exist_ok=True))
    return Path(shutil.copyfile(source, destination))


class _PatchingLoader(SourceFileLoader):
    patches: list[Patch]

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for patch in self.patches:
            patch(module)


class _PatchingFinder(MetaPathFinder):
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}  # by package

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (patches := self.patches.get(fullname.partition(".")[0])):
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PatchingLoader(fullname, spec.loader.path)
            spec.loader.patches = patches
        return spec
