"""Handrail, an inference server. `load` runs a model without a port; every module here is private.

Workers and the command's help import this file, so it must import nothing until a name is used.
"""

__all__ = ["Error", "Model", "load"]

TYPE_CHECKING = False  # type checkers go by the name, and `typing` is slow to import
if TYPE_CHECKING:
    from handrail.api import Error, Model, load
    from handrail.core.version import __version__ as __version__
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from handrail.core.version import __version__

            return __version__
        if name not in __all__:
            raise AttributeError(f"module 'handrail' has no attribute '{name}'")
        from handrail import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


del TYPE_CHECKING
