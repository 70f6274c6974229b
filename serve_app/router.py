"""Cache-aware routing: send a query to a replica that has cached its scene, unless that leaves another one idle."""

import hashlib
import random
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from serve_app.ray_compat import enable_routing_backoff, get_session_id

# At this queue length, a query goes to an idle replica even if that must encode the scene (about two queries' work).
SPILLOVER_QUEUE_LENGTH = 8
EXPECTED_QUERIES_PER_SCENE = 4  # the assumed number of future queries for an active scene
_RECENT_QUERIES_PER_REPLICA = 32  # the length of the window within which a scene counts as active
_MAX_TRACKED_SCENES = 10_000


class SceneAffinityPolicy:
    """With `use_hashing`, a new scene is assigned by rendezvous hashing, on which all ingress replicas agree."""

    def __init__(self, use_hashing: bool = False) -> None:
        self._use_hashing = use_hashing
        self._replicas_by_scene: LRUCache[str, list[Any]] = LRUCache(_MAX_TRACKED_SCENES)
        self._recent_assignments: deque[tuple[str, Any]] = deque()  # (scene key, replica id)

    def select_replica[ReplicaId](self, scene_key: str, queue_lengths: Mapping[ReplicaId, int]) -> ReplicaId:
        """Return the replica for a query about `scene_key`. `queue_lengths` has an entry for each live replica."""
        shortest_queue_replica = min(queue_lengths, key=lambda replica: (queue_lengths[replica], random.random()))
        warm_replicas = [replica for replica in self._replicas_by_scene.get(scene_key, ()) if replica in queue_lengths]
        if warm_replicas:
            selected = min(warm_replicas, key=queue_lengths.__getitem__)
        elif self._use_hashing:
            selected = max(queue_lengths, key=lambda replica: hashlib.sha256(f"{scene_key}{replica}".encode()).digest())
        else:
            selected = self._select_by_expected_load(queue_lengths)
        if queue_lengths[shortest_queue_replica] == 0 and queue_lengths[selected] >= SPILLOVER_QUEUE_LENGTH:
            selected = shortest_queue_replica
        self._replicas_by_scene[scene_key] = warm_replicas if selected in warm_replicas else [*warm_replicas, selected]
        self._recent_assignments.append((scene_key, selected))
        while len(self._recent_assignments) > _RECENT_QUERIES_PER_REPLICA * len(queue_lengths):
            self._recent_assignments.popleft()
        return selected

    def _select_by_expected_load[ReplicaId](self, queue_lengths: Mapping[ReplicaId, int]) -> ReplicaId:
        """Count active scenes too. Queue lengths lag, so a burst of new scenes would all be assigned to one replica."""
        active_scene_counts = Counter(replica for _, replica in set(self._recent_assignments))

        def compute_expected_load(replica: ReplicaId) -> int:
            return queue_lengths[replica] + EXPECTED_QUERIES_PER_SCENE * active_scene_counts[replica]

        return min(queue_lengths, key=lambda replica: (compute_expected_load(replica), random.random()))


class SceneRouter(RequestRouter):
    """Applies `SceneAffinityPolicy`. A request's session id is its scene's cache key."""

    def initialize_state(self, ingress_count: int = 1, **_: Any) -> None:
        self._policy = SceneAffinityPolicy(use_hashing=ingress_count > 1)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the selected replica, and then the others, which Serve tries if the first is at capacity."""
        if pending_request is None:
            return [candidate_replicas]
        enable_routing_backoff(pending_request)
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        queue_lengths = {replica_id: self.replica_queue_len_cache.get(replica_id) or 0 for replica_id in replicas}
        selected = replicas.pop(self._policy.select_replica(get_session_id(pending_request), queue_lengths))
        return [[selected], list(replicas.values())]
