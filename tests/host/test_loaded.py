"""The order in which models are loaded and unloaded, with stand-ins that take no time."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from server.rig import wait_for

from forerun import ForerunError
from forerun.engine.results import Status
from forerun.host.entry import ModelEntry
from forerun.host.loaded import LoadedModels, NoRoomError, OpenModel

SIZES = {"a": 4, "b": 4, "c": 4, "small": 1, "big": 9}


class Loader:
    room = 10

    def __init__(self):
        self.history, self.held, self.most = [], {}, 0
        self.broken, self.gate = set(), threading.Event()
        self.gate.set()

    def measure(self, entry):
        return SIZES[entry.source]

    def load(self, entry, size):
        self.history.append(f"+{entry.source}")
        assert self.gate.wait(120)
        if entry.source in self.broken:
            raise ForerunError(f"{entry.source} is damaged")
        self.held[entry.source] = size
        self.most = max(self.most, sum(self.held.values()))
        model = SimpleNamespace(name=entry.source, context=7, failure=None)
        model.status = lambda: Status(failure=model.failure)
        return OpenModel(model, None, size, False)

    def close(self, opened):
        del self.held[opened.model.name]
        opened.model.failure = "closed"
        self.history.append(f"-{opened.model.name}")


class Rig:
    def __init__(self):
        self.loader = Loader()
        self.models, self.history = LoadedModels(self.loader), self.loader.history

    def ask(self, name, *settings, **named):
        return self.models.acquire(ModelEntry(name, name), *settings, **named)

    def hold(self, name, *settings):
        lease = self.ask(name, *settings)
        lease.granted.result(120)
        return lease

    def use(self, *names, keep_alive=None):
        for name in names:
            self.models.release(self.hold(name, keep_alive))

    def wait_until_leaving(self, *names):
        residents = self.models._residents
        wait_for(lambda: {x.entry.name for x in list(residents.values()) if x.leaving} == set(names))


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr("forerun.host.loaded.gc", SimpleNamespace(collect=lambda: None))
    made = Rig()
    yield made
    made.loader.gate.set()
    made.models.close()
    assert (made.loader.held, made.loader.most <= Loader.room) == ({}, True)


def test_many_requests_share_one_load_and_a_loaded_model_answers_meanwhile(rig):
    rig.use("a")
    rig.loader.gate.clear()
    leases = [rig.ask("b") for _ in range(5)]
    wait_for(lambda: "+b" in rig.history)
    assert rig.ask("a").granted.done()
    rig.loader.gate.set()
    assert len({id(x.granted.result(120)) for x in leases}) == 1
    assert rig.history == ["+a", "+b"]


def test_a_failed_load_reaches_all_who_wait_and_is_tried_again(rig):
    rig.loader.broken.add("a")
    rig.loader.gate.clear()
    leases = [rig.ask("a") for _ in range(3)]
    rig.loader.gate.set()
    assert [str(x.granted.exception(120)) for x in leases] == ["a is damaged"] * 3
    rig.loader.broken.clear()
    rig.use("a")
    assert rig.history == ["+a", "+a"]


def test_a_dead_engine_is_replaced_once_its_requests_have_ended(rig):
    first = rig.hold("a")
    first.granted.result().model.failure = "it stopped"
    second = rig.ask("a")
    assert not second.granted.done()
    rig.models.release(first)
    assert second.granted.result(120).model.failure is None
    assert rig.history == ["+a", "-a", "+a"]


def test_the_least_recently_used_makes_room_and_none_goes_that_need_not(rig):
    rig.use("small", "a", "b", "a", "c")
    assert rig.history == ["+small", "+a", "+b", "-b", "+c"]
    assert [x.entry.name for x in rig.models.listed()] == ["c", "a", "small"]


def test_a_model_that_is_kept_for_ever_goes_last_and_a_busy_one_after_that(rig):
    rig.use("a", keep_alive=math.inf)
    rig.use("b")
    rig.hold("c")
    rig.use("b")
    assert rig.history == ["+a", "+b", "-b", "+c", "-a", "+b"]


def test_a_steady_stream_for_one_model_cannot_starve_another(rig):
    running, big = rig.hold("a"), rig.ask("big")
    rig.wait_until_leaving("a")
    later = rig.ask("a")
    rig.use("small")  # it fits beside either, so it need not wait
    assert not later.granted.done()
    rig.models.release(running)
    big.granted.result(120)
    assert not later.granted.done()
    rig.models.release(big)
    later.granted.result(120)
    assert rig.history == ["+a", "+small", "-a", "+big", "-big", "+a"]


def test_a_request_that_gives_up_frees_those_behind_it(rig):
    rig.hold("a")
    big = rig.ask("big")
    rig.wait_until_leaving("a")
    later = rig.ask("a")
    rig.models.release(big)
    later.granted.result(120)
    assert rig.history == ["+a"]


@pytest.mark.parametrize("keep_alive", [0, 0.01])
def test_the_idle_are_unloaded_in_their_time_and_never_while_in_use(rig, keep_alive):
    lease = rig.hold("a", keep_alive)
    rig.use("b", keep_alive=keep_alive)
    wait_for(lambda: "-b" in rig.history)
    assert "-a" not in rig.history
    rig.models.release(lease)
    wait_for(lambda: "-a" in rig.history)


def test_the_latest_request_sets_the_time_over_the_entrys(rig):
    entry = ModelEntry("a", "a", keep_alive=math.inf)
    for keep_alive, for_ever in [(None, True), (60, False), (None, True)]:
        rig.models.acquire(entry, keep_alive).granted.result(120)
        assert (rig.models.listed()[0].expires == math.inf) == for_ever


def test_two_names_share_an_engine_unless_their_options_differ(rig):
    first = rig.hold("a").granted.result()
    assert rig.models.acquire(ModelEntry("poet", "a", system="Rhyme.")).granted.result(120) is first
    rig.loader.gate.clear()
    rig.loader.broken.add("a")
    assert not rig.models.acquire(ModelEntry("lean", "a", settings={"kv": "q8"})).granted.done()


def test_a_load_at_the_start_displaces_nothing(rig):
    rig.use("a")
    assert isinstance(rig.ask("big", evicts=False).granted.exception(120), NoRoomError)
    assert rig.history == ["+a"]


def test_under_a_random_load_every_request_is_served_by_an_open_model(rig):
    def client(seed):
        draw = random.Random(seed)
        for _ in range(60):
            lease = rig.ask(draw.choice(list(SIZES)), draw.choice([None, 0, math.inf]))
            if draw.random() < 0.8:
                assert lease.granted.result(120).model.failure is None
            rig.models.release(lease)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))
