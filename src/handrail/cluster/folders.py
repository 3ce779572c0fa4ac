"""Brings a model's folder from the node that was given it to a replica's node.

Ray's own `working_dir` is limited in size and leaves out what git ignores, which is often the weights. Here
tasks on the first node read the files in pieces, and only when a node lacks them.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from handrail.cluster.folder_sync import list_folder, read_pieces, sync_folder
from handrail.core.errors import HandrailError
from handrail.targets.hub.download import download_repository

_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def locate(origin: str, folder: Path) -> Path:
    """`folder` is a path on the node `origin`. Returns a path on this node that holds the same files."""
    if origin == this_node():
        return folder
    if not any(node["NodeID"] == origin and node["Alive"] for node in ray.nodes()):  # type: ignore[no-untyped-call]
        return _without_origin(folder)

    def on_origin(function: Callable[..., Any], *arguments: object) -> Any:
        pinned = NodeAffinitySchedulingStrategy(origin, soft=False)
        task: Any = ray.remote(function)
        return ray.get(task.options(num_cpus=0, scheduling_strategy=pinned).remote(*arguments))

    try:
        return sync_folder(folder, on_origin(list_folder, folder), lambda *ask: on_origin(read_pieces, *ask))
    except OSError as error:
        cause = getattr(error, "cause", error)
        raise HandrailError(f"'{folder}' could not be copied to another node: {cause}.") from error


def _without_origin(folder: Path) -> Path:
    if folder.is_dir():
        return folder
    if snapshot := _HUB_SNAPSHOT.search(str(folder)):
        return download_repository(snapshot[1].replace("--", "/"), snapshot[2])
    raise HandrailError(f"This node has no '{folder}', and the node that had it has left the cluster.")
