"""What a real cluster cannot be made to do on cue: here the replicas are scripted."""

import asyncio

import httpx
import pytest
from ray.exceptions import ActorDiedError

from forerun import ForerunError
from forerun.server.cluster import build
from forerun.server.cluster.gateway import Gateway
from forerun.server.cluster.settings import Settings
from forerun.server.guard import AccessGuard
from forerun.server.limits import ServerLimits

OK = [{"type": "http.response.start", "status": 200, "headers": []}, {"type": "http.response.body"}]
ORIGIN = "http://localhost:3000"


class Replicas:
    """Stands for Ray's handle, and for the reply that it returns."""

    def __init__(self, *fates):
        self.fates, self.calls, self.cancelled = iter(fates), [], False
        self.silent = None in fates

    def options(self, **_):
        return self

    def remote(self, scope, body):
        self.calls.append((scope["path"], body))
        if self.silent:  # only now, or the body would race the clock
            self.gateway._limits = ServerLimits(patience=0.01)
        return self

    def cancel(self):
        self.cancelled = True

    async def __anext__(self):
        fate = next(self.fates, StopAsyncIteration())
        if isinstance(fate, Exception):
            raise fate
        return fate or await asyncio.Event().wait()


def post(replicas, key="key", prefix=""):
    gateway = Gateway(replicas, AccessGuard(keys=["key"], origins=[ORIGIN]))
    replicas.gateway = gateway

    async def call():
        transport = httpx.ASGITransport(await gateway(None), root_path=prefix)
        async with httpx.AsyncClient(
            transport=transport, headers={"x-api-key": key, "origin": ORIGIN}
        ) as client:
            return await client.post(f"http://localhost{prefix}/v1/messages", content=b"{}")

    return asyncio.run(call())


def test_a_request_whose_replica_dies_before_replying_is_sent_again():
    replicas = Replicas(ActorDiedError(), OK)
    assert post(replicas, prefix="/llm").status_code == 200
    assert replicas.calls == [("/v1/messages", b"{}")] * 2


@pytest.mark.parametrize("fates", [[ActorDiedError(), ActorDiedError(), OK], [None]])
def test_two_deaths_or_silence_give_a_503_in_the_callers_protocol(fates):
    replicas = Replicas(*fates)
    reply = post(replicas)
    assert (reply.status_code, reply.json()["type"]) == (503, "error")
    assert reply.headers["access-control-allow-origin"] == ORIGIN
    assert replicas.cancelled


def test_a_strangers_body_is_never_carried():
    replicas = Replicas(OK)
    post(replicas, key="wrong")
    assert replicas.calls == [("/v1/messages", b"")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "model is required"),
        ({"model": "m", "wieghts": "q4"}, "did you mean 'weights'"),
        ({"model": "m", "queue": 0}, "queue should be greater than 0"),
        ({"model": "m", "api_key": None}, "api_key should be"),
        ({"model": "m", "api_key": ""}, "is empty"),
        ({"model": "m", "cors_origin": "nowhere"}, "takes an origin"),
    ],
)
def test_a_mistake_in_the_config_is_named_before_any_model_loads(args, message):
    with pytest.raises(ForerunError, match=message):
        build(args)


def test_a_bare_off_in_yaml_turns_drafting_off():
    assert Settings.from_args({"model": "m", "draft": False}).options == {"draft": "off"}
