"""Ray's seam for choosing a replica. It runs in each gateway, and knows the live replicas."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from forerun.server.cluster.affinity import Homes


class ConversationRouter(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._homes = Homes(settings["full"])

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray would spin while none answers
        lengths = self.replica_queue_len_cache
        # Ray forgets a queue's length after some seconds, and a replica may be busy for minutes.
        await self._probe_queue_lens([x for x in candidate_replicas if lengths.get(x.replica_id) is None], 0)
        replicas = {x.replica_id.unique_id: x for x in candidate_replicas}
        loads = {name: lengths.get(x.replica_id) or 0 for name, x in replicas.items()}
        return [[replicas[name]] for name in self._homes.ranked(pending_request.metadata.session_id, loads)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._homes.settle(pending_request.metadata.session_id, replica_id.unique_id)
