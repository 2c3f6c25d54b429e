"""Calls all of forerun._native with arguments that are right but for one, for each seed from FIRST to END.

It runs as a child of the test, and prints each seed first, so that a crash names its case.
"""

import json
import math
import os
import sys
from collections import Counter
from random import Random

import numpy as np

if "FORERUN_TEST_BUILD" in os.environ:
    import swap_module  # noqa: F401

from forerun import _native as native
from forerun.plan.shapes import PagedGroup
from forerun.plan.weights import QuantType as Stored

Form, Finish = native.Form, native.Finish
WIDTH, VOCABULARY, ROWS, PAGES = 256, 45, 80, 10
# None lies between 2^17 and 2^24, where a size is allowed and merely large.
INTEGERS = [
    -(2**31),
    -2,
    -1,
    0,
    1,
    2,
    7,
    16,
    63,
    64,
    257,
    65537,
    2**24 + 1,
    2**30,
    2**31 - 1,
    2**63 - 1,
    2**64,
]
FLOATS = [0.0, -1.0, 5e-324, 3e38, 1e308, math.inf, -math.inf, math.nan]
REFUSALS = (ValueError, TypeError, MemoryError, native.LinkError)

passed, refused = Counter(), Counter()


def wrong(value, random):
    if random.random() < 0.05:
        return random.choice([None, "a", 99, 1.5, [], np.zeros((2, 2))])
    match value:
        case bool():
            return not value
        case int():
            return random.choice(
                [value - 1, value + 1, value * 2, random.randrange(20), random.choice(INTEGERS)]
            )
        case float():
            return random.choice(FLOATS)
        case Form() | Finish() | native.Rule():
            return random.choice(list(type(value)))
        case np.ndarray():
            odd = value.copy()
            some = np.random.default_rng(0).random(odd.shape) < random.random()
            odd[some] = random.choice(
                [math.nan, math.inf, -math.inf, 3e38] if odd.dtype.kind == "f" else [127, 0]
            )
            return random.choice([odd, odd, value[:0], value[1:], value[::2], np.concatenate([value, value])])
        case list() if not value or random.random() < 0.3:
            return random.choice([[], value[1:], value * 2, value[::-1], [*value, 0]])
        case list() | tuple():
            at = random.randrange(len(value))
            return type(value)([*value[:at], wrong(value[at], random), *value[at + 1 :]])
    return value


class Case:
    def __init__(self, seed, errs):
        self.random, self.errs = Random(seed), errs
        self.rng = np.random.default_rng(seed)
        self.isa = self.random.choice(native.usable_isas())

    def call(self, function, *arguments, errs=None):
        """None if it is refused."""
        if arguments and self.random.random() < (self.errs if errs is None else errs):
            arguments = wrong(arguments, self.random)
            arguments = arguments if isinstance(arguments, tuple) else ()
        try:
            result = function(*arguments)
        except REFUSALS:
            refused[function.__name__] += 1
            return None
        passed[function.__name__] += 1
        return result

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def sample(self):
        call, count = self.call, self.random.choice([1, 15, 17, 1000, 9000])
        values, ids = self.floats(count), np.arange(count, dtype=np.int32)
        for function in native.exp, native.log:
            call(function, 1.0, errs=0.7)
        for function in native.next_key, native.gumbel:
            call(function, 1, 2, errs=0.7)
        for function in native.log_sum_exp, native.odds:
            call(function, values, 1.0, errs=0.7)
        call(native.top_k, values, 20, errs=0.7)
        call(native.gumbel_argmax, values, self.random.choice([ids, None]), 1.0, 3, errs=0.7)
        call(native.likeliest, values, ids, 1.0, 3, 1.0, 4, errs=0.7)

    def draft(self):
        call, square = self.call, [[1.0, 0.0], [0.0, 1.0]]
        if index := call(native.SuffixIndex, self.random.choice([8, 8, 10, -1, 40]), errs=0):
            for _ in range(4):
                text = self.random.choices(range(4), k=self.random.choice([0, 1, 17, 40, 600]))
                call(index.add, text, errs=0.3)
                call(index.successors, text[:-1], 3, errs=0.3)
        if kalman := call(native.Kalman, square, [1.0, 0.5], square, 0.1, errs=0.5):
            call(kalman.update, [1.0, 1.0], 0.2, errs=0.7)

    def probe(self):
        size = self.random.choice([-1, 0, 2**40 + 1, 4 << 20, 4 << 20])
        if probe := self.call(native.Probe, self.isa, native.Pool(1), size, errs=0):
            for _ in range(9):
                self.call(probe.read, 3, 64, errs=0.7)

    def matrix(self, rows, columns, forms=tuple(Form)):
        form = self.random.choice(forms)
        if codebook := Stored[
            form.name.removesuffix("_HEADROOM")
        ].codebook:  # refused from the second time on
            self.call(self.weights.set_codebook, form, codebook.grid.reshape(-1))
        index = self.call(self.weights.add, form, rows, columns)
        if form.name in ("F16", "BF16", "Q8", "Q4") and self.random.random() < 0.5:
            stored, data = Form.F32, self.floats(rows * columns).view(np.uint8)
        else:
            size = Stored[form.name.removesuffix("_HEADROOM")].nbytes(rows * columns)
            stored, data = form, self.rng.integers(0, 48, size, np.uint8)  # any float in them is small
        self.call(self.weights.pack, index, 0, stored, data)
        return index

    def build(self):
        call, random = self.call, self.random
        size, kv_heads = random.choice([(16, 2), (32, 4), (64, 1), (128, 1), (128, 2)])
        forms = random.choices([Form.F16, Form.F16, Form.Q8, Form.Q4] if size > 16 else [Form.F16], k=2)
        self.state = random.choice([None, (1, 2, 4, 32, 64, 4, random.choice([Form.F16, Form.F32]), False)])
        threads = random.randint(1, 3)
        nodes = random.choice([[], random.choices([0, 1], k=threads)])
        pool = self.pool = call(native.Pool, threads, random.choice([[], [[]] * threads]), nodes)
        self.weights = call(native.Weights, self.isa, pool)
        window, latent = random.choice([None, None, 100]), forms == [Form.F16] * 2 and random.random() < 0.5
        self.cache = call(native.Cache, self.isa, 2, kv_heads, size, *forms, window, latent)
        self.page_bytes = PagedGroup(
            2, kv_heads, size, None, *(Stored[x.name] for x in forms), latent
        ).page_bytes
        states = self.state and call(native.States, *self.state)
        program = self.program = call(native.Program, pool, ROWS, self.weights, [self.cache], states)
        if program is None:
            return

        def buffer(width, selected=False):
            return call(program.add_buffer, width, selected)

        x, q, turned, both = (buffer(WIDTH) for _ in range(4))
        k, few, half, last = buffer(size * kv_heads), buffer(4), buffer(WIDTH // 2), buffer(WIDTH, True)
        norm, table = (self.floats(WIDTH), 1e-5, random.choice([1, 4])), self.matrix(VOCABULARY, WIDTH)
        call(program.embed, q, table, 1.0, random.choice([None, 2]))
        call(program.stand_in, x, q, random.randrange(2))
        call(program.stand_in, q, x, 1)
        self.mesh = native.MeshOps(program)
        call(program.input, half)
        constant = call(program.add_constant, self.floats(WIDTH), False)
        call(program.concat, both, [(half, 0, WIDTH // 2), (constant, 3, WIDTH // 2)])
        call(program.elementwise, x, both, random.choice(list(Finish)), 2.0, x, random.choice([None, both]))
        call(program.layer_norm, both, x, norm, self.floats(WIDTH))
        call(program.hadamard, q, x, 64, [1.0] * WIDTH, random.random() < 0.5)
        for layer in range(2):
            own = random.choices(list(Form), k=2)
            parts = [
                (out, self.matrix(n, WIDTH, own), Finish.STORE, 0)
                for out, n in ((k, size * kv_heads), (few, 4))
            ]
            call(program.matmul, x, random.choice([norm, None]), parts, 1)
            rope = call(program.add_rope, [0.5] * 4, 1.0, 0.1 * layer, 7, [0, 1, 2, 1] * layer)
            norms = (random.choice([None, (self.floats(size), 1e-5, 1)]) for _ in "qk")
            call(program.rope_cache, turned, q, [k] * (2 - latent), (0, layer), rope, *norms)
            mask = (
                random.choice([None, 5, 100]),
                random.choice([0, 4]),
                *(random.random() < 0.5 for _ in range(2)),
            )
            call(program.attention, q, turned, (0, layer), 0.1, mask, self.floats(layer * WIDTH // size))
        if latent and kv_heads == 1:
            picks = buffer(3)
            call(program.indexer, picks, turned, (0, 1), 4)
            call(program.sparse_attention, q, turned, picks, (0, 1), 0.1, 4)
        call(self.mesh.choose, both, q, x, buffer(2), 0.1, 1)
        small = [Form.F32, Form.BF16, Form.Q8, Form.Q4, Form.Q5_1]
        shapes = [(32, WIDTH)] * random.choice([1, 2]) + [(WIDTH, 32)]
        stacks, routes = [[self.matrix(*shape, small)] * 4 for shape in shapes], buffer(4)
        call(program.route, routes, few, True, self.floats(4), random.random() < 0.5, self.floats(4), 2, 1)
        biases = [self.floats(4 * rows) for rows, _ in shapes]
        call(program.experts, x, both, routes, stacks, biases, Finish.SILU)
        call(program.matmul, x, None, [(both, self.matrix(WIDTH, WIDTH // 2, small), Finish.STORE, 0)], 2)
        if self.state:
            mixed, weights = buffer(384), [self.floats(n) for n in (384 * 4, 4, 4, 384, 4)]
            call(program.recurrent, q, [mixed, few, few], native.Rule.DeltaNet, 0, weights[:3])
            call(program.recurrent, q, [mixed, few], native.Rule.Mamba2, 0, weights)
            call(program.add_state_group, call(native.States, *self.state))
            call(program.recurrent, q, [mixed, few], native.Rule.Mamba2, 0, weights, 1)
            call(program.add_states, 3)
        call(program.norm, q, x, norm)
        call(program.select, last, q)
        logits = buffer(VOCABULARY, True)
        call(program.matmul, last, None, [(logits, table, Finish.STORE, 0)], 1)
        self.views = [*(call(program.softmax, logits, 5) or ()), call(program.view, q)]
        for _ in range(2):
            call(program.add_pages, 0, PAGES // 2, random.choice([[], random.sample(range(4), 4)]))
        if random.random() < 0.2:
            self.link(x)

    def link(self, buffer):
        """Nobody is at the other end, so a wait must fail."""
        call, mesh = self.call, self.mesh
        ends = call(native.LocalLink.pair, 0.0) or native.LocalLink.pair(0.0)
        call(ends[1].close)
        call(mesh.connect, ends[0], self.random.randrange(2), errs=0)
        call(mesh.rest_in, [1])
        call(mesh.guard, *self.random.choices([False, True], k=2))
        call(mesh.send, buffer)
        call(mesh.share, [buffer, 0])
        call(mesh.handshake)

    def segment(self, state):
        random = self.random
        count, start = (
            random.choice([1, 2, 9, ROWS // 3]),
            random.choice([0, 1, 63, 500, PAGES * 64 - ROWS // 3]),
        )
        nodes = random.choice([0, count - 1, count - 1 if self.state else min(start + count, 256)])
        tokens, parents = (
            random.choices(range(VOCABULARY), k=count),
            [random.randint(-1, i - 1) for i in range(nodes)],
        )
        tables = [random.choices(range(PAGES), k=math.ceil((start + count) / 64))]
        spans = [(start, start + count - nodes)] if nodes < count and random.random() < 0.5 else []
        return (
            tokens,
            start,
            tables,
            parents,
            random.randint(0, count),
            state,
            spans,
            [self.floats(count, WIDTH // 2)],
            [(first, self.floats(end - first, 2 * WIDTH)) for first, end in spans],
            random.choice([None, np.arange(3 * count, dtype=np.int32).reshape(-1, 3)]),
            random.choice([0, 9]),
        )

    def step(self):
        call, program, random = self.call, self.program, self.random
        call(program.schedule, *random.choices([False, True], k=3))
        call(program.trace, random.random() < 0.5)
        if self.pool:
            call(self.pool.trace, random.random() < 0.2)
        call(program.run, [self.segment(state) for state in range(random.randint(0, 3))], errs=0.5)
        for _ in range(3 if self.errs else 0):  # or each field of a segment would seldom get its turn
            call(program.run, [wrong(self.segment(0), random)], errs=0)
        call(program.accept, 0, [0], errs=0.5)
        call(program.begin, [self.segment(0)], errs=0.5)
        for _ in range(random.randrange(5)):
            call(program.resume, random.choice([0.0, math.inf]))
        call(program.copy_state, 0, 1, errs=0.5)
        call(program.discard_pages, 0, [0, PAGES - 1], errs=0.5)
        call(program.copy_slots, 0, self.cache, [0, 65], [PAGES * 64 - 1, 3], errs=0.5)
        page = np.zeros(self.page_bytes, np.uint8)
        call(self.cache.read_page, 0, 64, page, self.pool, errs=0.5)
        call(self.cache.write_page, 1, 7, page, self.pool, errs=0.5)
        for reader in program.counts, program.times:
            call(reader)

    def run(self):
        """What the views show once they alone keep the program alive."""
        self.views = []
        self.sample()
        if self.random.random() < 0.05:
            self.probe()
        self.build()
        if self.program:
            for _ in range(6):
                self.step()
        self.draft()
        self.program = self.mesh = self.cache = self.weights = self.pool = None
        return [view[:ROWS].tobytes() for view in self.views if view is not None]


def main(first, end):
    bystander = Case(1, errs=0)
    bystander.build()
    batch = [([1, 2, 3], 0, [[0]], [], 3, 0, [], [bystander.floats(3, WIDTH // 2)], [], None, 0)]

    def result():
        bystander.program.run(batch)
        return bystander.views[3][:3].copy()

    before = result()
    assert 0 < np.abs(before).max() < math.inf
    for seed in range(first, end):
        print(seed, flush=True)
        Case(seed, errs=[0, 0.02, 0.05, 0.15][seed % 4]).run()
        assert np.array_equal(result(), before), "another program's memory was written"
    print(json.dumps({"passed": passed, "refused": refused}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
