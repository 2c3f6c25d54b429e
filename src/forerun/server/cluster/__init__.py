"""The server as a Ray Serve application: a gateway in front of replicas of the model."""

from typing import Any

from ray import serve

from forerun.server.cluster.gateway import Gateway
from forerun.server.cluster.replica import Replica
from forerun.server.cluster.router import ConversationRouter
from forerun.server.cluster.settings import Settings

__all__ = ["build"]

# Ray then queues nothing: each replica has a queue of its own, and refuses in the caller's protocol.
_SHARED: dict[str, Any] = {"max_ongoing_requests": 1 << 16, "graceful_shutdown_timeout_s": 25}


def build(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. docs/cluster.md lists the `args`."""
    settings = Settings.from_args(args)
    router = {"request_router_class": ConversationRouter, "request_router_kwargs": {"full": settings.full}}
    replicas = serve.deployment(Replica, request_router_config=router, **_SHARED)
    gateway = serve.deployment(Gateway, ray_actor_options={"num_cpus": 0}, **_SHARED)
    guard = settings.guard()
    return gateway.bind(replicas.bind(settings, guard), guard)
