"""However a step is cut for many threads and several NUMA nodes, it has the bits of one thread."""

import numpy as np
import pytest
from plans import (
    ISAS,
    assert_same_bits,
    attention_plan,
    backend,
    on_reference,
    outputs,
    random_weight,
    recorder,
    text,
    weight,
)

from forerun import _native
from forerun.backends.cpu import CpuBackend
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.ops import Activation
from forerun.plan.weights import QuantType

Q4_K, Q6_K, Q8, IQ2_XS = QuantType.Q4_K, QuantType.Q6_K, QuantType.Q8, QuantType.IQ2_XS
CAPACITY = Capacity(rows=200, top_k=8)
# Each thread's node. A system that lacks one gives other memory.
LAYOUTS = [[0] * 2, [0, 0, 1], [0] * 8 + [1] * 8, [0] + [1] * 2 + [2] * 60 + [3] * 7]


def gain(rng, width):
    return weight(rng.uniform(0.5, 1.5, width))


def decoder_plan(rng):
    """Normed heads, matrices of several forms on one input, biased experts, and a long row of logits."""
    f, width = recorder(32), 256

    def matrix(rows, columns, form):
        return random_weight(rng, rows, columns, form, size=columns**-0.5)

    table = random_weight(rng, 17_000, width, Q8)
    x = f.embed(table)
    normed = f.append(ops.Norm(x, gain(rng, width), 1e-6))
    q, k, v = (f.matmul(normed, matrix(*x)) for x in [(256, width, Q4_K), (64, width, Q8), (64, width, Q6_K)])
    q, k = (f.append(ops.Norm(x, gain(rng, 32), 1e-6)) for x in (q, k))
    x = f.matmul(f.attend(q, k, v, 0.2), matrix(width, 256, IQ2_XS), residual=x)
    routes = f.append(ops.Route(f.matmul(x, matrix(5, width, QuantType.F32)), 3, True))
    stacks = [tuple(matrix(*shape, Q8) for _ in range(5)) for shape in [(96, width)] * 2 + [(width, 96)]]
    biases = tuple(weight(rng.standard_normal(5 * stack[0].rows)) for stack in stacks)
    return f.finish(f.matmul(f.append(ops.Experts(x, routes, *stacks, biases=biases)), table))


def wide_plan(rng):
    """Rows so wide that even one is cut into pieces, which end inside a norm's runs and a spread's."""
    f, width = recorder(), 7680
    x = f.embed(weight(rng.standard_normal((50, width))))
    x = f.append(ops.Norm(f.append(ops.Norm(x, gain(rng, 1920), 1e-6, 3)), gain(rng, 480), 1e-6))
    x = f.elementwise(f.embed(weight(rng.standard_normal((50, 160)))), Activation.SIGMOID, times=x)
    normed = f.append(ops.Norm(x, gain(rng, width), 1e-6))
    parts = [f.matmul(normed, random_weight(rng, 32, width, form)) for form in (Q4_K, Q8, IQ2_XS)]
    by_heads = f.matmul(
        f.append(ops.Norm(x, gain(rng, width), 1e-6)), random_weight(rng, 96, 2560, Q6_K), heads=3
    )
    return f.finish(f.concat(*parts, by_heads))


def story(plan, nodes):
    made = CpuBackend(plan, CAPACITY, len(nodes), _native.Pool(len(nodes), nodes=nodes))
    made.add_pages(4)
    seen, start = [], 0
    for rows in (170, 1, 2, 7):
        found = made.run([text(np.arange(start, start + rows) % 50, start)._replace(logits=min(rows, 7))])
        seen += [x[: min(rows, 7)].tobytes() for x in (found.whole, found.top_ids, found.log_sums)]
        start += rows
    return seen


@pytest.mark.parametrize("make", [decoder_plan, wide_plan])
def test_any_threads_on_any_nodes_give_the_bits_of_one(make):
    plan = make(np.random.default_rng(0))
    alone = story(plan, [0])
    for nodes in LAYOUTS:
        assert story(plan, nodes) == alone, nodes
    expected = on_reference(plan, 2)
    found = outputs(backend(plan, ISAS[0]), text(range(2)))
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())


def test_norms_that_are_folded_into_the_rope_have_the_bits_of_separate_ones():
    def run(shown):
        rng, f = np.random.default_rng(0), recorder(32)
        q, k, v = (f.embed(weight(rng.standard_normal((50, width)))) for width in (128, 64, 64))
        q, k = (f.append(ops.Norm(x, gain(rng, 32), 1e-6)) for x in (q, k))
        made = backend(f.finish(f.attend(q, k, v, 0.2), **({"q": q, "k": k} if shown else {})), ISAS[0])
        made.trace(True)
        return outputs(made, text(range(20))), sum(isinstance(op, ops.Norm) for op, *_ in made.timeline())

    (folded, none), (separate, both) = run(shown=False), run(shown=True)
    assert (none, both) == (0, 2)
    assert_same_bits(folded, separate)


def tasks_of(plan, threads, segment):
    made = backend(plan, ISAS[0], threads=threads)
    made.pool.trace(True)
    made.run([segment])
    return [len(job.ends) for job in made.pool.trace(False)]


@pytest.mark.parametrize(("threads", "tasks"), [(2, 4), (16, 16), (64, 32)])
def test_a_short_context_with_grouped_queries_has_a_task_for_each_thread(threads, tasks):
    plan = attention_plan(np.random.default_rng(0), 4, 8, 32)
    assert tasks_of(plan, threads, text([1], 200))[-1] == tasks


def test_one_wide_row_is_normed_staged_and_ranked_on_several_threads():
    rng, f = np.random.default_rng(0), recorder()
    normed = f.append(ops.Norm(f.embed(weight(rng.standard_normal((1, 8192)))), gain(rng, 8192), 1e-6))
    plan = f.finish(
        f.matmul(f.matmul(normed, random_weight(rng, 32, 8192, Q8)), random_weight(rng, 32768, 32, Q8))
    )
    _select, staging, *_, maxima, sums_and_best = tasks_of(plan, 16, text([0]))
    assert (staging, maxima, sums_and_best) == (16, 16, 17)


@pytest.mark.parametrize("wrong", [{"nodes": [0]}, {"cpus": [[0]] * 3}])
def test_a_pool_is_placed_whole_or_not_at_all(wrong):
    with pytest.raises(ValueError, match="for each thread"):
        _native.Pool(2, **wrong)
