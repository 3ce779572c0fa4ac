"""Keeps each sequence on the replica that holds its state."""

import random
from collections import OrderedDict
from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

_MAX_REMEMBERED = 100_000


class SequenceRouter(ConsistentHashRouter):
    """A hash alone would move a share of the living sequences whenever a lost replica is replaced."""

    def initialize_state(self, **options: Any) -> None:
        super().initialize_state(num_fallback_replicas=0)
        self._homes: OrderedDict[str, ReplicaID] = OrderedDict()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        if not (candidate_replicas and pending_request and (sequence := pending_request.metadata.session_id)):
            return [random.sample(candidate_replicas, len(candidate_replicas))]  # of equals, the first wins
        home_id = self._homes.pop(sequence, None)
        # A dead replica stays on the ring until the controller notices, and its share has no ranks.
        fresh = ranks[0][0] if ranks else random.choice(candidate_replicas)
        home = next((one for one in candidate_replicas if one.replica_id == home_id), fresh)
        self._homes[sequence] = home.replica_id
        if len(self._homes) > _MAX_REMEMBERED:
            self._homes.popitem(last=False)
        return [[home]]
