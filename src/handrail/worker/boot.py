"""A worker's first code. It is run by path, as its Python may be a user's, without Handrail installed."""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

_HERE = Path(__file__).resolve().parent


class _OwnPackages:
    """Finds our packages alone: the folder that holds them may hold all of the server's others too."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in ("handrail", "triton_python_backend_utils"):
            return None
        return spec_from_file_location(name, _HERE.parents[1] / name / "__init__.py")


def _main() -> None:
    descriptors, private_tmp = map(json.loads, sys.argv[1:])
    sys.argv[:] = [""]  # so that a parser in the user's code finds no arguments
    if sys.path and Path(sys.path[0]) == _HERE:
        del sys.path[0]
    if private_tmp:
        from handrail.worker.private_tmp import enter_private_tmp

        enter_private_tmp(descriptors, *private_tmp)
    from handrail.worker.loop import main

    main(descriptors)


sys.meta_path.insert(0, _OwnPackages())  # also in the children that multiprocessing spawns
if __name__ == "__main__":
    _main()
elif __name__ == "__mp_main__":
    from handrail.worker.runtimes.handler.spawn_imports import make_handler_importable

    make_handler_importable()
