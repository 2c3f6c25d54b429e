import pytest

from forerun import ForerunError
from forerun.measure.arm import ROW_TRIES, OwnArm, greedy
from forerun.measure.internals import runner_of

TOKENS = list(range(10, 110))


@pytest.fixture
def steps(engine, monkeypatch):
    """Each step's first position, rows, and rows with logits."""
    seen, run = [], runner_of(engine).backend.run

    def record(batch):
        seen.extend((segment.start, len(segment.tokens), segment.logits) for segment in batch)
        return run(batch)

    monkeypatch.setattr(runner_of(engine).backend, "run", record)
    return seen


def test_no_round_reuses_the_prefix_of_another(engine, steps):
    for _ in range(2):
        OwnArm(engine).prefill(TOKENS)
    assert steps == [(0, 100, 1)] * 2


def test_decode_runs_the_given_steps_after_the_first_token(engine, steps):
    OwnArm(engine).decode(TOKENS[:8], 3)
    assert steps == [(0, 8, 1), (8, 1, 1), (9, 1, 1), (10, 1, 1)]


def test_the_curve_asks_for_every_row_at_one_depth_and_gives_its_pages_back(engine, steps):
    assert len(OwnArm(engine).rows(TOKENS, 60, [1, 8])) == 2
    assert steps[1:] == [(60, 1, 1)] * ROW_TRIES + [(60, 8, 8)] * ROW_TRIES
    assert runner_of(engine).cache.pool.taken == 0


def test_timing_python_leaves_the_engine_as_it_was(engine):
    before = runner_of(engine)
    OwnArm(engine).python(TOKENS, greedy(4))
    assert runner_of(engine) is before


def test_rounds_at_depth_roll_back_and_never_fill_again(engine, steps):
    arm = OwnArm(engine)
    arm.prefill(TOKENS)
    for _ in range(2):
        arm.decode(TOKENS, 1, 99)
        arm.prefill(TOKENS, 70)
    assert steps == [(0, 100, 1)] + [(99, 1, 1), (100, 1, 1), (70, 30, 1)] * 2


def test_tokens_that_were_not_kept_are_an_error_and_not_a_slow_round(engine):
    with pytest.raises(ForerunError, match="could not keep 70"):
        OwnArm(engine).prefill(TOKENS, 70)
