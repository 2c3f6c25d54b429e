"""A recurrent layer's result depends on the row's own path, however that was cut into steps and trees."""

import numpy as np
import pytest
from plans import ISAS, assert_same_bits, backend, outputs, path_to, random_tree, weight

from forerun.plan.batch import Capacity, Segment
from forerun.plan.record import Recorder
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import QuantType

TOKENS = 20
POISON = TOKENS
MAMBAS = [StateGroup(2, 2, 6, 32, 80, 4), StateGroup(2, 1, 2, 16, 16, 2, QuantType.F16)]
SHAPES = [
    StateGroup(2, 2, 4, 32, 48, 4),
    StateGroup(2, 2, 6, 16, 16, 4, QuantType.F16, cyclic=True),
    StateGroup(2, 1, 1, 48, 32, 1),
    StateGroup(2, 1, 3, 0, 32, 3),  # convolutions alone
    *MAMBAS,
]


def plan_of(shape):
    rng = np.random.default_rng(1)
    f = Recorder()
    table = rng.standard_normal((TOKENS + 1, 32))
    table[POISON] = np.nan
    x, heads, outs = f.embed(weight(table)), shape.value_heads, []
    for _ in range(shape.layers):
        mixed, a, b = (
            f.matmul(x, weight(rng.normal(0, 0.3, (n, 32)))) for n in (shape.channels, heads, heads)
        )
        taps, rates = weight(rng.standard_normal(shape.channels * shape.taps)), weight(-rng.random(heads) / 4)
        bias, common = weight(rng.standard_normal(heads)), (f.recurrent_layer(shape), mixed, taps)
        if shape in MAMBAS:
            shift, skips = (weight(rng.standard_normal(n)) for n in (shape.channels, heads))
            outs.append(f.scale(f.mamba2(*common, a, rates, bias, shift, skips, shape.value_size), 1 / 200))
        elif shape.key_size:
            outs.append(f.delta_net(*common, a, b, rates, bias, shape.value_size))
        else:
            outs.append(f.scale(f.short_convolution(*common), 1 / 4))
    return f.finish(f.concat(*outs))


def ready(shape, isa=ISAS[0], **settings):
    made = backend(plan_of(shape), isa, **settings)
    made.add_states(3)
    return made


def rows(tokens, start=0, parents=(), state=0):
    return Segment(list(tokens), start, [0] * 16, list(parents), len(tokens), state)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_instruction_set_follows_the_reference_through_a_tree_and_its_acceptance(shape):
    def story(made):
        seen = [outputs(made, rows(range(9), 0, [-1, -1, 1, 0, 2]))]
        made.accept(0, [1, 2])
        made.copy_state(0, 2)
        return np.concatenate([*seen, outputs(made, rows([5, 6], 6, state=2))])

    first, *rest = (story(ready(shape, isa, threads=1 + i % 3)) for i, isa in enumerate(ISAS))
    for other in rest:
        assert_same_bits(other, first)
    tolerance = 3e-4 if shape.form is QuantType.F16 else 3e-6
    np.testing.assert_allclose(first, story(ready(shape, "reference")), rtol=2e-6, atol=tolerance)
    assert np.abs(first).mean() > 10 * tolerance


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_trees_and_neighbours_change_no_bit(shape):
    rng = np.random.default_rng(2)
    made, alone = ready(shape), ready(shape, threads=1)
    made.run([rows([POISON], state=state) for state in range(3)])  # a text that starts at 0 forgets this
    texts = [[], []]
    for _ in range(8):
        batch = []
        for state, held in enumerate(texts):
            parents = random_tree(rng, int(rng.integers(7)))
            tokens = rng.integers(TOKENS, size=int(rng.integers(not held or not parents, 4)) + len(parents))
            batch.append(rows(tokens.tolist(), len(held), parents, state))
        found = iter(outputs(made, *batch))
        for segment, held in zip(batch, texts, strict=True):
            trunk = len(segment.tokens) - len(segment.parents)
            paths = [path_to(node, segment.parents) for node in range(-1, len(segment.parents))]
            ends = [segment.tokens[:trunk] + [segment.tokens[trunk + n] for n in path] for path in paths]
            for end in [*(segment.tokens[: i + 1] for i in range(trunk)), *ends[1:]]:
                assert_same_bits(next(found), outputs(alone, rows(held + end))[-1])
            kept = int(rng.integers(len(paths)))
            made.accept(segment.state, paths[kept])
            held += ends[kept]


def test_a_long_chunk_with_a_tree_at_its_end_is_the_same_text():
    made = ready(SHAPES[1])
    long = made.companion(plan_of(SHAPES[1]), Capacity(400, 1), own_cache=False)
    tokens = np.random.default_rng(3).integers(TOKENS, size=330).tolist()
    made.run([rows(tokens[:200])])
    expected = outputs(made, rows(tokens[200:], 200))
    assert_same_bits(outputs(long, rows(tokens, 0, range(-1, 29), state=1))[200:], expected)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda made: made.run([rows([1], state=-1)]), "state is out of range"),
        (lambda made: made.run([rows([1]), rows([2])]), "share a state"),
        (lambda made: made.run([rows([1], 5, [-1, 0])]), "all new"),
        (lambda made: made.run([rows([1], 0, [-1])]), "needs a trunk"),
        (lambda made: made.accept(0, [1]), "path from the trunk"),
        (lambda made: made.accept(0, [0, 1, 2]), "path from the trunk"),
        (lambda made: made.accept(1, [0]), "no tree"),
        (lambda made: (made.accept(0, [0]), made.accept(0, [0])), "no tree"),
        (lambda made: made.copy_state(0, 3), "state is out of range"),
    ],
)
def test_a_bad_use_of_a_state_is_refused(act, cause):
    made = ready(SHAPES[2])
    made.run([rows([1, 2, 3], 0, [-1, 0])])
    with pytest.raises(ValueError, match=cause):
        act(made)
