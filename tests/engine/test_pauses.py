"""A prompt that runs beside answers takes as many rows as keep their step short, by pinned prices."""

from dataclasses import replace

import pytest
from engine.rig import Listener, bits, core_of, settle, start_together, text, write_costs

from forerun import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=2, seed=1, logprobs=1, ignore_eos=True)


def arrive(folder, costs, beside):
    """Each step of a long prompt as (its rows, the step's seconds), and its answer."""
    llm = LLM(folder, threads=1, draft="off", draft_costs=costs)
    long, steps = Listener(llm, text(400), PARAMS), []
    stream = Listener(llm, text(5, 1), replace(PARAMS, max_tokens=100))
    scheduler, curve = core_of(llm).scheduler, core_of(llm).runner.costs
    schedule = scheduler.next

    def recorded():
        work = schedule()
        if rows := sum(x.count for x in work if x.sequence.stats is long.job.stats and not x.context):
            steps.append((rows, curve.seconds(*curve.load([x.extent for x in work]))))
        return work

    scheduler.next = recorded
    start_together(llm, [stream, long] if beside else [long])
    settle()
    return steps, bits(long.outputs[0])


def test_a_prompt_beside_a_stream_fills_half_a_second_a_step(tiny_folder, tmp_path):
    costs = write_costs(tmp_path, row_price=1e-7)
    (alone, wanted), (beside, found) = (arrive(tiny_folder, costs, x) for x in (False, True))
    assert [rows for rows, _ in alone] == [128, 128, 128, 16]
    assert all(0.45 < seconds <= 0.5 for _, seconds in beside[1:-1])
    assert sum(rows for rows, _ in beside) == 400
    assert found == wanted


@pytest.mark.parametrize(("row_price", "chunk"), [(1e-10, 128), (1e-5, 8)])
def test_the_chunk_stays_between_its_bounds(tiny_folder, tmp_path, row_price, chunk):
    steps, _ = arrive(tiny_folder, write_costs(tmp_path, row_price), beside=True)
    assert {rows for rows, _ in steps[1:-2]} == {chunk}
