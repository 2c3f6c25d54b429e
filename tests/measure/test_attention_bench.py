import numpy as np
import pytest

from forerun import ForerunError
from forerun.backends.cpu import CpuBackend
from forerun.measure.attention import cost, run
from forerun.measure.rounds import Figure
from forerun.measure.settings import AttentionSettings
from forerun.measure.synthetic import TREE, SyntheticCache, pool_pages
from forerun.options import Options
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE, PagedGroup

SHAPE = PagedGroup(2, 2, 32)


def test_every_page_holds_the_seeded_rows_whatever_its_layout():
    caches = [
        SyntheticCache(SHAPE.stored_as("q8"), 2, 41, layouts, 1)
        for layouts in (Layouts(), Layouts("0123", "0213", "1302"))
    ]
    tiled, mixed = (cache.output(41 * PAGE, len(TREE)) for cache in caches)
    assert tiled == mixed
    # Empty pages would dilute the mean of the values, twentyfold.
    deep, shallow = (np.frombuffer(caches[0].output(pages * PAGE, 1), np.float32).std() for pages in (40, 2))
    assert 0.7 < deep / shallow < 1.4


def test_each_timed_step_reads_other_pages_than_the_last(monkeypatch):
    cache, seen = SyntheticCache(SHAPE, 1, 7, Layouts(), 1), []
    monkeypatch.setattr(CpuBackend, "run", lambda self, batch: seen.extend(batch))
    for rows in (1, 1, 1, 4):
        cache.seconds(100, rows)
    assert [segment.pages for segment in seen] == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert [(segment.start, segment.parents) for segment in seen[2:]] == [(99, []), (96, TREE)]


def test_a_pool_is_far_larger_than_the_cpu_cache_even_for_a_shallow_sequence(monkeypatch):
    monkeypatch.setattr("forerun.measure.synthetic.last_level_cache", lambda: 100 << 20)
    shape = PagedGroup(1, 4, 256).stored_as("q4")
    assert pool_pages(shape, 16 << 10) * shape.page_bytes >= 800 << 20
    assert pool_pages(PagedGroup(1, 32, 64), 240 << 10) * PAGE == 240 << 10


def test_the_share_is_of_whichever_limit_allows_less():
    rates = {"bandwidth": 1000, "f32": 1000, "q8": 4000, "int16": 2000}
    seconds = {"f16 10 1": 5.12, "q8 10 1": 2.72, "q8 10 4": 3.84}
    found = {name: Figure.of([value]) for name, value in (rates | seconds).items()}
    shape = PagedGroup(1, 2, 32).stored_as("q8")
    one, four = (cost(found, "q8", shape, 1, 10, rows) for rows in (1, 4))
    assert (one.limit, one.share_of_limit.median) == ("bandwidth", pytest.approx(0.5))  # 1,360 bytes
    assert (four.limit, four.share_of_limit.median) == (
        "arithmetic",
        pytest.approx(0.5),
    )  # 2 x 2,560 products
    assert (one.times_f16.median, four.times_one_row.median) == (5.12 / 2.72, 3.84 / 2.72)


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [({"shape": ["2x80"]}, "80"), ({"shape": ["999x512"], "depth": ["16384K"]}, "lower --depth")],
)
def test_a_cache_that_cannot_be_made_is_refused_before_any_work(wanted, cause):
    with pytest.raises(ForerunError, match=cause):
        run(None, Options(), AttentionSettings(**wanted), pytest.fail)
