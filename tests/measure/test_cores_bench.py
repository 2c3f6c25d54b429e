from types import SimpleNamespace

import pytest

from forerun import ForerunError
from forerun.measure import cores
from forerun.measure.replay import BARRIER_SECONDS, replay
from forerun.measure.settings import CoresSettings
from forerun.options import Options


@pytest.mark.parametrize(
    ("tasks", "size", "at_once", "least", "idle"),
    [
        ([1] * 8, 0, 1, 2, 0),
        ([1] * 5, 0, 1, 1.25, 0.75),  # the fifth runs alone
        ([1, 1], 0, 1, 0.5, 0.5),
        ([3, 1, 1, 1] + [0] * 12, 0, 1, 1.5, 1.5),  # the first thread's others are stolen
        ([1] * 8, 80, 1, 8, 0),  # one thread can use all the bandwidth
        ([1] * 5, 25, 1, 2.5, 0.5),  # four run at half speed, and the last uses half the bandwidth
        ([1] * 12 + [0] * 36, 0, 4, 3, 1),  # the first thread takes four together
    ],
)
def test_a_job_on_four_threads_takes_what_was_worked_out_by_hand(tasks, size, at_once, least, idle):
    time = replay(tasks, size, at_once, threads=4, bandwidth=10)
    assert (time.least, time.idle, time.barrier) == pytest.approx((least, idle, 2 * BARRIER_SECONDS))


def test_all_that_is_in_no_job_counts_as_lost_and_a_drafts_jobs_are_told_apart():
    def job(start, *ends):
        return SimpleNamespace(start=start, ends=ends, bytes=0, at_once=1)

    step = cores.TracedStep(16, seconds=15, target_seconds=10, jobs=[job(1, 2, 3), job(7, 11, 13, 14)])
    found = cores.replayed([step], threads=2, bandwidth=1)
    # Python has 3 s, and the draft 1. The target has 3 s alone, 3.5 of work, and a tail of 0.5.
    assert found.seconds == pytest.approx(11)
    shares = found.python_share, found.drafting_share, found.serial_share, found.idle_share, found.lost_share
    assert [11 * x for x in shares] == pytest.approx([3, 1, 3, 0.5, 6.5], abs=1e-4)


def test_real_steps_of_one_row_and_of_a_tree_are_replayed(tiny_folder):
    settings = CoresSettings(rounds=1, cores=["4"], depth=["70"])
    report = cores.run(str(tiny_folder), Options(draft=str(tiny_folder)), settings, lambda text: None)
    one, tree = report.steps
    assert (one.threads, one.rows.median, tree.rows.median) == (4, 1, 16)
    assert one.drafting_share.median == 0 < tree.drafting_share.median
    assert 0 < one.lost_share.median < 1


@pytest.mark.parametrize("counts", ["0", "1025", "many", "8,-1"])
def test_a_count_of_threads_that_no_pool_takes_is_refused(counts):
    with pytest.raises(ForerunError, match="--cores takes numbers"):
        CoresSettings(cores=[counts]).check(Options())
