import os
import threading
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import plans
import pytest
from mesh import cases

from forerun import ForerunError, _native
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.mesh import next_roles
from forerun.mesh.backend import Emulation
from forerun.mesh.local import LocalMesh
from forerun.mesh.rewrite import on_two_devices
from forerun.plan import ops
from forerun.plan.batch import Segment
from forerun.plan.mesh_ops import Send, Share


def mesh_of(plan, tolerance, threads=2, timeout=60):
    return LocalMesh(
        cases.device(plan, threads), plan, cases.CAPACITY, cases.how(tolerance), threads, timeout
    )


@pytest.mark.parametrize(("kv", "threads"), [("f16", 2), ("q8-q4", 4)])
@pytest.mark.parametrize(("pattern", "tolerance"), cases.CASES)
def test_two_devices_give_the_emulations_bits_and_their_caches_agree(pattern, tolerance, kv, threads):
    plan = cases.model(pattern, kv=kv)
    mesh, by_hand = mesh_of(plan, tolerance, threads), cases.by_hand(plan, tolerance)
    expected = cases.play(by_hand)
    assert cases.play(mesh) == expected
    assert cases.play(Emulation(cases.device(plan), plan, cases.CAPACITY, cases.how(tolerance))) == expected
    for device in mesh.pair.devices:
        reader = device.companion(plan, cases.CAPACITY, own_cache=False)
        assert cases.read_cache(reader) == cases.read_cache(by_hand)


@pytest.mark.parametrize("pattern", ["hhhh", "mmmm", "hmhm", "mhhh", "hwhw"])
def test_the_main_path_moves_as_the_state_table_says(pattern):
    mesh = mesh_of(cases.model(pattern), 0.1)
    mesh.trace(True)
    _, hits = cases.play(mesh)[-1]
    assert hits == [[kind == "h"] for kind in pattern]
    roles, senders = (1, -1), []
    layers = [op.cache for op in cases.model(pattern).ops_of(ops.Attention)]
    for kind in pattern:
        senders.append(roles.index(max(roles)))
        roles = next_roles(roles, tuple(int(kind == "h" and role >= 0) for role in roles))
    assert [device.mesh.is_sender for device in mesh.pair.devices] == [role >= 0 for role in roles]
    for rank, timeline in enumerate(mesh.timelines()):
        attended = {layers.index(op.cache) for op, _, _ in timeline if isinstance(op, ops.Attention)}
        assert attended == {layer for layer, sender in enumerate(senders) if sender == rank}


def test_the_receiver_rests_in_layers_that_keep_missing_until_they_hit_and_no_bit_changes():
    plan = cases.model("hmhm")
    mesh, by_hand = mesh_of(plan, 0.1), cases.by_hand(plan, 0.1)
    mesh.trace(True)
    prompt = np.random.default_rng(1).integers(cases.TOKENS, size=cases.PROMPT).tolist()
    for backend in (mesh, by_hand):
        backend.add_pages(8)
        backend.run([Segment(prompt, 0, cases.PAGES, [], 1)])

    def step(speculative):
        batch = [cases.row(1, cases.PROMPT)._replace(lossy=speculative)]
        plans.assert_same_bits(plans.outputs(mesh.pair, *mesh.offered(batch)), plans.outputs(by_hand, *batch))
        return [sum(isinstance(op, ops.Matmul) for op, _, _ in timeline) for timeline in mesh.timelines()]

    eager = step(1)
    resting = [step(1) for _ in range(8)][-1]
    assert min(resting) > 0
    assert sum(resting) < sum(eager)
    assert [step(0) for _ in range(9)][-1] == step(1) == [sum(resting), 0]
    assert step(1) == resting


@pytest.mark.parametrize(("pattern", "tolerance"), [("hmhm", 0.1), ("mmmm", 0.8), ("whmh", 0.1)])
def test_a_receiver_that_rests_and_wakes_changes_no_bit(pattern, tolerance, monkeypatch):
    monkeypatch.setattr("forerun.mesh.local._PATIENCE", 1)
    plan = cases.model(pattern)
    mesh, by_hand = mesh_of(plan, tolerance), cases.by_hand(plan, tolerance)
    assert cases.play(mesh) == cases.play(by_hand)
    for device in mesh.pair.devices:
        reader = device.companion(plan, cases.CAPACITY, own_cache=False)
        assert cases.read_cache(reader) == cases.read_cache(by_hand)


def test_the_receiver_rests_where_guesses_keep_missing_unless_it_is_a_gpus(monkeypatch):
    monkeypatch.setattr("forerun.mesh.local._PATIENCE", 2)
    plan, products = cases.model("mmm"), []
    cpus, streams = mesh_of(plan, 0.1), mesh_of(plan, 0.1)
    streams.pair.devices = [
        SimpleNamespace(run=x.run, mesh=SimpleNamespace(is_sender=True), timeline=x.timeline, trace=x.trace)
        for x in streams.pair.devices
    ]
    for mesh in (cpus, streams):
        mesh.trace(True)
        cases.play(mesh)
        products.append(sum(isinstance(op, ops.Matmul) for op, _, _ in mesh.timelines()[1]))
    assert products[0] == 0 < products[1]


def test_a_tolerance_of_zero_is_plain_decoding_and_a_larger_one_is_not():
    plan = cases.model("hmhm")
    plain, none, some = (
        [bits for bits, _ in cases.play(x)]
        for x in (cases.device(plan), mesh_of(plan, 0), mesh_of(plan, 0.1))
    )
    assert plain == none != some


def test_each_row_takes_the_guess_by_its_own_test():
    """One layer whose output is its attention, so that NumPy can do the choosing."""
    rng, f = np.random.default_rng(0), plans.recorder(32)
    q, k, v = (f.embed(plans.weight(rng.standard_normal((plans.TOKENS + 1, n)))) for n in (64, 32, 32))
    plan = f.finish(f.attend(q, k, v, 2 / np.sqrt(32)))
    *before, attention, select = plan.ops
    ends = replace(attention, mask=ops.Mask(cases.WINDOW, prefix=cases.WINDOW))
    tokens, mesh = np.random.default_rng(1).integers(plans.TOKENS, size=250).tolist(), mesh_of(plan, 0.9)
    guess, exact = (
        plans.outputs(plans.backend(x, plans.ISAS[0]), plans.text(tokens))[200:]
        for x in (ops.Plan((*before, ends, select), plan.outputs, plan.cache), plan)
    )
    close = np.linalg.norm(guess - exact, axis=1) <= 0.9 * np.linalg.norm(exact, axis=1)
    assert 5 < close.sum() < 45
    mesh.add_pages(4)
    mesh.run([plans.text(tokens[:200])])
    found = plans.outputs(mesh, plans.text(tokens[200:], 200)._replace(lossy=50))
    plans.assert_same_bits(found, np.where(close[:, None], guess, exact))


def test_the_reference_runs_the_emulation():
    plan = cases.model("hmwh")
    reference = Emulation(ReferenceBackend(plan, cases.CAPACITY), plan, cases.CAPACITY, cases.how(0.1))
    reference.add_pages(3)
    logits = reference.run([Segment(list(range(cases.TOKENS)) * 4, 0, [0, 1, 2], [], 1, lossy=1)])
    assert logits.named["hits"][-1].tolist() == [1, 0, 0, 1]


def test_a_layer_sends_one_guess_and_shares_only_what_is_live():
    split = on_two_devices(cases.model("mwm"), cases.how(0.1))
    # k and v; then the gate and the residual, and at last the first layer's exposed output too.
    assert [len(op.tensors) for op in split.ops if isinstance(op, Share)] == [4, 2, 5]
    assert sum(isinstance(op, Send) for op in split.ops) == 2


@pytest.mark.parametrize(
    ("roles", "flags", "after"),
    [
        ((1, -1), (0, 0), (1, -1)),
        ((-1, 0), (0, 0), (-1, 0)),
        ((1, -1), (1, 0), (-1, 0)),
        ((-1, 0), (0, 1), (1, -1)),
    ],
)
def test_the_state_table(roles, flags, after):
    assert next_roles(roles, flags) == after


@pytest.mark.parametrize(("roles", "flags"), [((1, -1), (1, 1)), ((1, 0), (0, 0)), ((1, -1), (2, 0))])
def test_a_state_outside_the_table_is_an_error(roles, flags):
    with pytest.raises(ForerunError):
        next_roles(roles, flags)


class Peer:
    """A link to nobody, which claims a flag at each handshake."""

    def __init__(self, *flags):
        self.flags = iter(flags)

    def exchange(self, flag):
        return next(self.flags)

    def share(self, data, sending=True):
        pass

    send = share


def test_a_device_refuses_a_handshake_in_which_both_skipped():
    plan = cases.model("hhh")
    device = cases.offering(cases.device(on_two_devices(plan, cases.how(0.1))), plan)
    device.mesh.connect(Peer(0, 1), 0)
    device.add_pages(1)
    with pytest.raises(_native.LinkError, match="both devices skipped"):
        device.run([cases.row(1, 0, [0])])


def test_the_receiver_runs_on_while_the_sender_is_held_before_its_exact_sum():
    """Each end is wrapped in Python, and the sender's `send` returns only once the receiver is a layer on."""
    plan, ahead = on_two_devices(cases.model("mmm"), cases.how(0)), threading.Semaphore(0)

    class End:
        def __init__(self, inbox, outbox):
            self.inbox, self.outbox, self.guessed = inbox, outbox, False

        def exchange(self, flag):
            if self.guessed:
                ahead.release()
            self.outbox.put(flag)
            return self.inbox.get(timeout=60)

        def share(self, data, sending):
            self.outbox.put(data) if sending else np.copyto(data, self.inbox.get(timeout=60))

        def send(self, data):
            self.outbox.put(data)
            overlaps.append(ahead.acquire(timeout=60))

        def receive(self, data):
            data[:], self.guessed = self.inbox.get(timeout=60), True

    overlaps, queues, devices = [], [SimpleQueue(), SimpleQueue()], [cases.device(plan), cases.device(plan)]
    for rank, device in enumerate(devices):
        device.mesh.connect(End(queues[rank], queues[1 - rank]), rank)
        cases.offering(device, cases.model("mmm")).add_pages(1)
    second = threading.Thread(target=devices[1].run, args=([cases.row(1, 0, [0])._replace(lossy=0)],))
    second.start()
    devices[0].run([cases.row(1, 0, [0])._replace(lossy=0)])
    second.join()
    assert overlaps == [True] * 3


def test_a_device_that_fails_or_stalls_is_an_error_and_no_hang(monkeypatch):
    plan = cases.model("hmh")
    failing, stalling, resume = mesh_of(plan, 0.1), mesh_of(plan, 0.1, timeout=0.1), threading.Event()
    for mesh in (failing, stalling):
        mesh.add_pages(1)

    def fail(batch):
        raise MemoryError

    monkeypatch.setattr(failing.pair.devices[1], "run", fail)
    with pytest.raises(MemoryError):
        failing.run([cases.row(1, 0, [0])])
    monkeypatch.setattr(stalling.pair.devices[1], "run", lambda batch: resume.wait())
    with pytest.raises(ForerunError, match=r"did not answer.*0\.1 s"):
        stalling.run([cases.row(1, 0, [0])])
    resume.set()


def test_the_second_device_keeps_off_one_core():
    before, mesh = set(threading.enumerate()), mesh_of(cases.model("hmh"), 0.1)
    [thread] = [x for x in set(threading.enumerate()) - before if x.name == "forerun-device-1"]
    cases.play(mesh)
    assert len(os.sched_getaffinity(thread.native_id)) == max(len(os.sched_getaffinity(0)) - 1, 1)


def test_pages_keep_one_numbering_when_the_second_cache_is_once_refused(monkeypatch):
    plan, add_pages, calls = cases.model("hmhm"), CpuBackend.add_pages, []

    def second_fails(self, count, layout="tiled", groups=None):
        calls.append(count)
        if len(calls) == 2:
            raise MemoryError
        add_pages(self, count, layout, groups)

    mesh, expected = mesh_of(plan, 0.1), cases.play(cases.by_hand(plan, 0.1))
    monkeypatch.setattr(CpuBackend, "add_pages", second_fails)
    with pytest.raises(MemoryError):
        mesh.add_pages(3)
    assert cases.play(mesh) == expected
    assert calls == [3, 3, 1, 4, 4, 4]
