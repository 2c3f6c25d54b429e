"""Nothing reaches a kernel unchecked."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import ISAS, backend, outputs, recorder, text, weight

from forerun import ForerunError, _native
from forerun._native import Finish, Form
from forerun.backends.cpu import chosen_isa
from forerun.plan.batch import Segment


def new_cache(head_size=16, keys=Form.F16, values=Form.F16):
    return _native.Cache(ISAS[0], 1, 2, head_size, keys, values, None, False)


def new_program(weights=None, states=None):
    return _native.Program(_native.Pool(1), 3, weights or _native.Weights(ISAS[0]), [new_cache()], states)


@pytest.fixture(scope="module")
def made():
    f = recorder()
    x = f.embed(weight(np.random.default_rng(0).standard_normal((10, 32))))
    return backend(f.finish(f.attend(x, x, x, 1.0)), ISAS[0], pages=8)


@pytest.mark.parametrize(
    ("segment", "cause"),
    [
        (Segment([], 0, [0], [], 0), "no tokens"),
        (Segment([10], 0, [0], [], 1), "token id"),
        (Segment([-1], 0, [0], [], 1), "token id"),
        (Segment([0], -1, [0], [], 1), "start"),
        (Segment([0], 2**31 - 1, [0], [], 1), "start"),
        (Segment([0], 64, [0], [], 1), "page table"),
        (Segment([0], 0, [8], [], 1), "page is out"),
        (Segment([0], 0, [-1], [], 1), "page is out"),
        (Segment([0], 0, [0], [], 2), "logits"),
        (Segment([0], 0, [0], [], -1), "logits"),
        (Segment([0], 0, [0], [-1, 0], 1), "too many nodes"),
        (Segment([0], 300, [0] * 5, [-1] * 257, 1), "too many nodes"),
        (Segment([0, 0], 0, [0], [-1, 1], 1), "parent"),
        (Segment([0, 0], 0, [0], [-2, 0], 1), "parent"),
        (Segment([0] * 257, 0, [0] * 5, [], 1), "more rows"),
        (Segment([0], 0, [0], [], 1, inputs={"hidden": np.zeros((1, 32), np.float32)}), "inputs"),
        (Segment([0], 0, [0], [], 1, spans=[(0, 2)]), "spans"),
        (Segment([0], 1, [0], [], 1, spans=[(0, 2)]), "spans"),
        (Segment([0, 0], 0, [0], [-1], 1, spans=[(0, 2)]), "spans"),
        (Segment([0, 0, 0], 0, [0], [], 1, spans=[(0, 2), (1, 3)]), "spans"),
    ],
)
def test_a_bad_segment_is_refused_and_harms_nothing(made, segment, cause):
    before = outputs(made, text([1, 2, 3]))
    with pytest.raises(ValueError, match=cause):
        made.run([segment])
    np.testing.assert_array_equal(outputs(made, text([1, 2, 3])), before)


@pytest.mark.parametrize(("sources", "targets"), [([0], []), ([-1], [0]), ([0], [512]), ([2**62], [0])])
def test_a_bad_copy_is_refused(made, sources, targets):
    with pytest.raises(ValueError, match=r"pair up|out of range"):
        made.copy_slots(sources, targets)


@pytest.mark.parametrize(
    ("first_row", "size", "cause"),
    [(0, 33, "whole rows"), (-1, 34, "range"), (3, 68, "range"), (2**31 - 1, 34, "range")],
)
def test_weights_that_do_not_fit_their_matrix_are_refused(first_row, size, cause):
    weights = _native.Weights(ISAS[0])
    with pytest.raises(ValueError, match=cause):
        weights.pack(weights.add(Form.Q8, 4, 32), first_row, Form.Q8, np.zeros(size, np.uint8))


@pytest.mark.parametrize(
    ("count", "order", "cause"),
    [
        (0, [], "slab"),
        (2**31 - 1, [], "slab"),
        (1, [0, 1, 2], "axes"),
        (1, [0, 1, 2, 2], "axes"),
        (1, [0, 1, 2, 4], "axes"),
        (1, [-1, 1, 2, 3], "axes"),
        (1, [0, 1, 2, 3, 0], "axes"),
    ],
)
def test_a_bad_slab_is_refused(count, order, cause):
    program = new_program()
    with pytest.raises(ValueError, match=cause):
        program.add_pages(0, count, order)


@pytest.mark.parametrize(
    ("head_size", "keys", "values"),
    [
        (48, Form.Q8, Form.F16),
        (16, Form.F16, Form.Q4),
        (32, Form.F32, Form.F16),
        (32, Form.F16, Form.BF16),
    ],
)
def test_a_cache_of_a_form_that_the_kernels_lack_is_refused(head_size, keys, values):
    with pytest.raises(ValueError, match="a cache is f16, or"):
        new_cache(head_size, keys, values)


small, any_buffer = st.integers(-1, 5), st.integers(-1, 9)
vectors = st.sampled_from([0, 2, 16, 32, 40, 64, 128]).map(lambda width: np.ones(width, np.float32))
norms = st.tuples(vectors, st.just(1e-5), st.sampled_from([1, 1, 0, 2]))
finishes, layers = st.sampled_from(Finish), st.integers(-1, 1)
maybe, columns = st.none() | any_buffer, st.sampled_from([-1, 0, 2, 8, 32])
caches, masks = st.tuples(layers, layers), st.tuples(st.none() | small, small, *[st.booleans()] * 2)
parts = st.lists(st.tuples(small, small, finishes, any_buffer), max_size=2)
stacks = st.lists(st.tuples(*[st.sampled_from([0, 0, 0, 1, 3])] * 2), min_size=1, max_size=4)
biases, pickings = st.lists(vectors, max_size=3), (st.booleans(), vectors, small, small)
taps, rates = (st.just(np.ones(width, np.float32)) for width in (128, 2))
calls = st.one_of(
    st.tuples(st.just("embed"), any_buffer, small, st.just(1.0)),
    st.tuples(st.just("norm"), any_buffer, any_buffer, norms),
    st.tuples(st.just("layer_norm"), any_buffer, any_buffer, norms, vectors),
    st.tuples(st.just("elementwise"), any_buffer, any_buffer, finishes, st.just(2.0), maybe, maybe),
    st.tuples(st.just("concat"), any_buffer, st.lists(st.tuples(any_buffer, columns, columns), max_size=2)),
    st.tuples(
        st.just("hadamard"), small, any_buffer, st.sampled_from([0, 8, 16, 48, 64]), vectors, st.just(True)
    ),
    st.tuples(st.just("matmul"), any_buffer, st.none() | norms, parts, st.sampled_from([1, 1, 0, 2])),
    st.tuples(st.just("route"), st.integers(4, 7), any_buffer, st.booleans(), vectors, *pickings),
    st.tuples(st.just("experts"), small, small, st.integers(5, 6), stacks, biases, finishes),
    st.tuples(st.just("rope_cache"), small, small, st.lists(any_buffer, max_size=3), caches, layers),
    st.tuples(st.just("attention"), small, small, caches, st.just(1.0), masks, vectors),
    st.tuples(
        st.just("recurrent"),
        small,
        st.lists(st.sampled_from([2, 5, 5, 6]), max_size=3),
        st.sampled_from(_native.Rule),
        layers,
        st.tuples(taps, rates, vectors),
    ),
    st.tuples(st.just("choose"), any_buffer, small, small, any_buffer, st.just(0.1), layers),
    st.tuples(st.just("select"), small, any_buffer),
    st.tuples(st.just("softmax"), any_buffer, st.integers(-1, 41)),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(calls, min_size=30, max_size=50))
def test_whatever_program_is_accepted_stays_in_its_own_memory(calls):
    weights = _native.Weights(ISAS[0])
    program = new_program(weights, _native.States(1, 1, 2, 16, 16, 2, Form.F16, False))
    for width, selected in [
        (32, False),
        (32, False),
        (64, False),
        (32, True),
        (40, True),
        (2, False),
        (2, True),
    ]:
        program.add_buffer(width, selected)
    program.add_constant(np.ones(32, np.float32), False)
    program.add_constant(np.ones(40, np.float32), True)
    program.add_rope([1.0] * 4, 1.0, 0.1, 2)
    for form, rows, columns in [
        (Form.Q8, 32, 32),
        (Form.Q4, 64, 32),
        (Form.F16, 40, 32),
        (Form.F32, 32, 64),
    ]:
        weights.add(form, rows, columns)
    program.add_pages(0, 2, [])
    program.add_states(1)
    mesh = _native.MeshOps(program)
    for name, *arguments in calls:
        with contextlib.suppress(ValueError):
            getattr(mesh if name == "choose" else program, name)(*arguments)
    assert (
        program.run([([0, 1, 31], 63, [[1, 0]], [-1, -1], 2, 0, [], [], [], None, 0)]) is None
    )  # the sanitizers are the judge
    program.accept(0, [1])


def test_an_instruction_set_that_the_machine_lacks_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(ForerunError, match=r"'mmx'.*portable"):
        chosen_isa()
