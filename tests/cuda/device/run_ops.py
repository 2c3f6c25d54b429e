import json
from dataclasses import replace

import numpy as np
import plans as cases
import ptx
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from forerun.backends.cuda import compiler, gpu, trial
from forerun.backends.cuda.attention import worker_count
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.kernels import attention, matmul, records
from forerun.backends.cuda.ranking import Ranking
from forerun.backends.cuda.step import Bucket, bucket_rows
from forerun.backends.cuda.weights import DeviceWeights, PackedMatrix
from forerun.backends.reference import ReferenceBackend
from forerun.cli import _dispatch
from forerun.errors import ForerunError
from forerun.measure.gpu import bench, checks, plans
from forerun.mesh.rewrite import Speculation, on_one_device
from forerun.plan.batch import Capacity, Segment
from forerun.plan.ops import Activation
from forerun.plan.record import Recorder
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import QuantType

CAPACITY = Capacity(160, 4)
# These differ from another form only in how NumPy reads them, or in a number that the kernel is handed.
ALIKE = {
    f"matmul {x}"
    for x in (
        "f32",
        "q3_k",
        "q4_k",
        "pq2_0",
        "ternary_64",
        "q4",
        "q4_1",
        "q5_0",
        "q5_k",
        "iq4_nl",
        "tq1_0",
        "tq2_0",
        "q2_0",
        "ptq1_0",
        "iq1_s",
        "iq2_xxs",
        "iq2_s",
    )
}


def made(plan, pages=3):
    backend = CudaBackend(plan, CAPACITY)
    backend.add_pages(pages)
    return backend


def memory(backend):
    backend.gpu.wait()
    slabs = [slab for group in backend.groups for slab in group.slabs]
    return [x.cpu().numpy().tobytes() for x in (*slabs, *backend.cache.states)]


def test_the_command_checks_every_op_and_times_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        bench, "cases", lambda span: {k: v for k, v in checks.cases(span).items() if k not in ALIKE}
    )
    assert _dispatch(["bench", "--gpu", str(tmp_path / "report.md"), "--rounds", "1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert list(found) == ["device", "versions", "bandwidth", "checks", "figures", "left_out"]
    assert list(found["figures"][0]) == ["name", "seconds", "spread", "share", "note"]
    assert len(found["checks"]) == 29
    assert not found["left_out"]
    text = (tmp_path / "report.md").read_text()
    for words in (
        "q4 decode, 1 row",
        "torch's SDPA",
        "alignment off",
        "scan_once off",
        "prefilter off",
        "random",
        "layers on the CPU: 1",
        "tiny experts on the CPU",
    ):
        assert words in text


@pytest.mark.parametrize("form", [x for x in QuantType if x.codebook or x is QuantType.MXFP4])
def test_a_matrix_takes_the_memory_that_the_budget_counts(form):
    device = gpu.Gpu(abstract=True)
    before, matrix = device.allocated, plans.Random(form).matrix(256, 512)
    DeviceWeights(device).matrix(matrix)
    assert device.allocated - before == matrix.nbytes <= 1.25 * form.nbytes(256 * 512)


@pytest.mark.parametrize("form", [x for x in QuantType if x.quantized])
def test_the_card_splits_blocks_as_numpy_does(form):
    device, weight = gpu.Gpu(), plans.Random(form).matrix(40, 512)
    with device.active():
        by_numpy = PackedMatrix(device, [weight], None)
        by_numpy.load(None)
        assert torch.equal(DeviceWeights(device).matrix(weight).data, by_numpy.data)


def test_each_expert_reads_its_own_indices_signs_and_scales():
    f = Recorder()
    x = f.embed(plans.Random().matrix(plans.TOY.vocabulary, 256), 16.0)
    roles = (plans.Random(QuantType[name]) for name in ("IQ2_XS", "IQ1_M", "IQ3_XXS"))
    stacks = [(random.matrix(256, 256), random.matrix(256, 256)) for random in roles]
    plan = f.finish(f.experts(x, f.route(f.slice(x, 0, 2), 1, True), *stacks, Activation.SILU))
    batch = [Segment(list(range(6)), 0, [0], [], 6)]
    found, expected = (x.run(batch).whole[:6] for x in (made(plan), cases.backend(plan, "reference")))
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def test_matmuls_of_one_input_share_a_launch_where_they_are_alike():
    f, q4, q8 = Recorder(), plans.Random(QuantType.Q4), plans.Random(QuantType.Q8)
    x = f.embed(plans.Random().matrix(plans.TOY.vocabulary, 96), 10.0)
    biased = [f.matmul(x, q4.matrix(n, 96), bias=q4.vector(n)) for n in (600, 24, 40)]
    plain = [f.matmul(x, random.matrix(40, 96)) for random in (q4, q8, q8)]
    gated = [f.gated_matmul(x, q4.matrix(40, 96), up.matrix(40, 96)) for up in (q4, q8)]
    plan, batch = f.finish(f.concat(*biased, *plain, *gated)), [Segment(list(range(9)), 0, [0], [], 9)]
    backend = made(plan)
    found, expected = (each.run(batch).whole[:9] for each in (backend, cases.backend(plan, "reference")))
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    launches = launches_of(backend, Bucket(8, 8, False))
    assert [len(x.arguments[1]) for x in launches if x.kernel is matmul.matmul] == [3, 1, 2, 2, 1, 1]


def launches_of(backend, bucket):
    return [x for each in backend.replayer.instructions(bucket)[0] for x in each.launches]


@pytest.mark.parametrize(
    ("form", "changes", "saved"),
    [
        (QuantType.Q4, {"head_size": 96}, 2 * 4 - 1),
        (QuantType.F16, {"experts": 3, "active": 2}, 2 * 3 - 1),
        (QuantType.Q4_K, {"width": 256, "inner": 256, "head_size": 128}, 2 * 3 - 1),
    ],
)
def test_a_kernel_that_does_its_neighbours_work_gives_the_same_bits(monkeypatch, form, changes, saved):
    """Two norms and two stagings a layer; but the last attention's rows are first selected."""
    plan = plans.transformer(
        replace(plans.TOY, layers=2, heads=2, kv_heads=1, normed_heads=True, **changes), form
    )
    backend, bucket = made(plan), Bucket(8, 8, False)
    fused, fewer = cases.outputs(backend, cases.text(range(3))), len(launches_of(backend, bucket))
    monkeypatch.setattr(compiler, "_span_read", lambda *_: 0)
    monkeypatch.setattr(compiler, "_head_norms", lambda _: {})
    backend = made(plan)
    assert len(launches_of(backend, bucket)) - fewer == saved
    rows = 33 if "experts" in changes else 3  # experts stage their own results, but not in prefill
    cases.assert_same_bits(fused, cases.outputs(backend, cases.text(range(rows)))[:3])


def test_prefills_tile_is_taken_where_it_is_less_work_and_changes_no_bit():
    backend = made(plans.attention(replace(plans.TOY, heads=3, kv_heads=1), "f16", 70), 4)
    prompt, tree = cases.text(range(130)), Segment([1, 2, 3], 0, [3], [-1, 0, 0], 3)
    prefills = [backend.program.step.prepare(x).prefills for x in ([prompt, tree], [tree] * 12, [tree])]
    assert prefills == [True, False, False]
    tiles = [x.constants["QUERIES"] for x in launches_of(backend, Bucket(256, 256, True, True)) if x.ampere]
    assert tiles == [128]
    together = cases.outputs(backend, prompt, tree)
    for start in (0, 60, 120):
        rows = range(start, start + 10)
        cases.assert_same_bits(cases.outputs(backend, cases.text(rows, start)), together[rows])
    cases.assert_same_bits(cases.outputs(backend, tree), together[130:])


def test_a_kernel_starts_early_only_after_one_that_expects_it():
    class Kernel:
        def __init__(self, *names):
            self.arg_names = names

        def __getitem__(self, grid):
            return lambda **keywords: early.append(keywords.get("launch_pdl"))

    device, early = gpu.Gpu(abstract=True), []
    plain, overlapping = (gpu.KernelLaunch(x, (1,), ()) for x in (Kernel(), Kernel("OVERLAP")))
    for device.overlaps in (True, False):
        device.run([overlapping, overlapping, plain, overlapping, overlapping])
    assert early == [False, True, None, False, True, False, False, None, False, False]


def test_only_a_step_that_captures_its_graph_is_cold():
    backend = made(plans.product(QuantType.F32, 32))
    assert [backend.run([cases.text(range(n))]).cold for n in (1, 2, 9, 1)] == [True, False, True, False]


def test_slabs_are_taken_in_growing_lots_and_do_not_overlap(monkeypatch):
    backend, sizes, zeros = made(plans.attention(plans.TOY, "f16"), 1), [], gpu.Gpu.zeros
    monkeypatch.setattr(gpu.Gpu, "zeros", lambda *x: sizes.append(x[1]) or zeros(*x))
    for _ in range(6):
        backend.add_pages(1)
    page = backend.cache.shape.page_bytes
    assert [2 * words // page for words in sizes] == [2, 4]
    assert np.diff(sorted(slab.data_ptr() for slab in backend.groups[0].slabs)).min() >= page


@pytest.mark.skipif(not records.INTERPRETED, reason="a card runs this code itself, in every check")
@pytest.mark.parametrize("form", ["Q6_K", "Q5_0", "PQ2_0", "IQ4_NL", "IQ2_XXS"])
def test_the_ptx_that_unpacks_weights_means_what_the_interpreter_does_in_its_place(monkeypatch, form):
    def in_fours(code, x, y):
        result = ptx.run(getattr(code, "value", code), x.handle.data, y.handle.data)
        return tl.tensor(TensorHandle(result, tl.uint8), x.type)

    plan = plans.product(QuantType[form])
    expected = cases.outputs(made(plan), cases.text([1, 2]))
    monkeypatch.setattr(records, "INTERPRETED", False)
    monkeypatch.setattr(records, "_in_fours", in_fours)
    cases.assert_same_bits(cases.outputs(made(plan), cases.text([1, 2])), expected)


def test_buckets_and_workers():
    assert [bucket_rows(n) for n in (0, 1, 9, 17, 33, 128, 129)] == [0, 8, 16, 32, 128, 128, 256]
    assert [worker_count(n, 4) for n in (510, 210, 252, 3)] == [508, 208, 252, 3]


def test_a_warm_up_writes_nothing_and_padding_only_its_rows():
    hybrid = made(plans.recurrent(StateGroup(1, 1, 2, 16, 16, 4)))
    hybrid.add_states(2)
    for backend in (hybrid, made(plans.attention(plans.TOY, "f16"))):
        backend.run([Segment([1, 2, 3], 0, [1], [], 1, state=1)])
        with backend.gpu.active():
            backend.program.step.prepare([Segment([4, 5, 6], 3, [1], [-1, -1], 1, state=1)])
            before = memory(backend)
            backend.replayer._silence()
            for instruction in backend.replayer.instructions(Bucket(8, 8, True))[0]:
                backend.gpu.run(instruction.launches)
        assert memory(backend) == before
    assert not any(memory(hybrid)[-2])
    assert any(memory(hybrid)[-1])
    slots = np.frombuffer(before[0], np.int16).reshape(2, 3, 2, 64, -1).any(axis=(0, 2, 4))
    assert np.flatnonzero(slots).tolist() == [64, 65, 66]


def test_graphs_outlive_new_slabs_and_not_a_moved_table():
    backend = made(plans.attention(replace(plans.TOY, layers=2, heads=1, kv_heads=1), "f16"), 1)
    first = cases.outputs(backend, cases.text([1, 2]))
    graphs = backend.replayer.graphs(Bucket(8, 8, False))
    launches = [x for each in graphs[0].instructions for x in each.launches]
    assert sum(x.kernel is attention.scan for x in launches) == 1
    for count, kept in ((1, True), (4096, False)):
        backend.add_pages(count)
        cases.assert_same_bits(cases.outputs(backend, cases.text([1, 2], pages=[count])), first)
        assert (backend.replayer.graphs(Bucket(8, 8, False)) is graphs) == kept


def test_a_prefix_and_short_room_for_partials(monkeypatch):
    """A guess skips whole spans. With no room to cut, a piece folds its spans itself, to the same bits."""
    plan = on_one_device(
        plans.attention(replace(plans.TOY, heads=1, kv_heads=1), "f16"), Speculation(1e9, 20)
    )
    roomy, reference = made(plan, 2), ReferenceBackend(plan, CAPACITY)
    reference.add_pages(2)
    span = roomy.gpu.tiles.span
    steps = [
        Segment(
            [5, 6],
            64 * (3 * span + 1) - 2,
            [0] * 3 * span + [1],
            [],
            2,
            inputs={"hits": np.float32([[0], [1]])},
        )
    ]
    exact = {"logits": 0, "inputs": {"hits": np.zeros((64, 1), np.float32)}}
    for backend in (roomy, reference):
        backend.run([cases.text(range(64), pages=[page])._replace(**exact) for page in (0, 1)])
    found = cases.outputs(roomy, *steps)
    np.testing.assert_allclose(found, cases.outputs(reference, *steps), atol=3e-3)
    cramped = roomy.companion(plan, CAPACITY, own_cache=False)
    scans = cramped.program.attention._scans
    scans |= {view: scan._replace(room=2) for view, scan in scans.items()}
    cases.assert_same_bits(cases.outputs(cramped, *steps), found)


def test_a_later_rows_nan_stays_its_own():
    backend = made(cases.attention_plan(np.random.default_rng(0), 1, 2, 32, "q8"))
    rows = cases.outputs(backend, cases.text([1, 2, cases.POISON, 3]))
    assert (
        np.isnan(rows).all(axis=1).tolist()
        == np.isnan(rows).any(axis=1).tolist()
        == [False, False, True, True]
    )


def test_ties_go_to_the_lower_id_among_many_chunks():
    table = np.random.default_rng(0).integers(-3, 3, (2, 640)).astype(np.float32)
    table[1, :600] = -np.inf
    f = cases.recorder()
    logits = made(f.finish(f.embed(cases.weight(table)))).run([cases.text([0, 1])])
    assert logits.top_ids[:2].tolist() == np.argsort(-table, kind="stable")[:, :4].tolist()
    np.testing.assert_allclose(logits.log_sums[:2], np.logaddexp.reduce(table.astype(float), 1), 1e-6)
    assert logits.whole.item(1, 620) == table[1, 620]
    assert logits.whole.shape[1] == 640


def test_the_callers_torch_settings_do_not_matter():
    with torch.inference_mode(), torch.device("meta"):
        backend = made(plans.product(QuantType.F32, 32))
    assert np.isfinite(cases.outputs(backend, cases.text([1]))).all()


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError])
def test_out_of_memory_is_one_line(monkeypatch, kind):
    backend = made(plan := plans.attention(plans.TOY, "f16"))

    def refuse(*_):
        raise kind("CUDA out of memory.\nMany lines")

    monkeypatch.setattr(gpu.Gpu, "zeros", refuse)
    with pytest.raises(MemoryError):
        backend.add_pages(1)
    with pytest.raises(ForerunError, match=r"^the GPU is out of memory; try a smaller context.*weights=q4$"):
        CudaBackend(plan, CAPACITY)


def test_the_trial_passes_a_sound_gpu_and_not_a_wrong_one(monkeypatch):
    plan = plans.transformer(replace(plans.TOY, layers=2, heads=1, kv_heads=1), QuantType.Q8)
    assert trial.fault(plan, 64, 1) is None
    monkeypatch.setattr(Ranking, "launches", lambda *_: [])
    assert "ranks its logits wrongly" in trial.fault(plan, 64, 1)
    monkeypatch.setattr(gpu.Gpu, "run", lambda *_: None)
    assert "differs from the CPU's" in trial.fault(plan, 64, 1)
