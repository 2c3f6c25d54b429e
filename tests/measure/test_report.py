import pytest

from forerun.measure.report import Report, plain, show
from forerun.measure.rounds import Estimate, Figure, Finding, Rounds


@pytest.mark.parametrize(
    ("value", "name", "text"),
    [
        (Figure.of([0.002, 0.0009, 0.0031]), "first_token_seconds", "2.00 ms (0.90 to 3.10)"),
        (3e-8, "seconds_per_position", "30.00 ns"),
        (Figure.of([20.26]), "peer_tokens_per_second", "20.3 (20.3 to 20.3)"),
        (3.5e10, "read bandwidth", "35.0 GB/s"),
        (Estimate(0.5, None, None), "acceptance", "50.0%"),
        (1.5, "times_peer", "1.50x"),
        (2_500_000, "peak_bytes", "2.5 MB"),
        (False, "same_text", "NO"),
        (None, "speedup", "-"),
    ],
)
def test_a_values_name_gives_its_unit(value, name, text):
    assert show(value, name) == text


def test_a_table_leaves_out_its_empty_columns_and_the_json_leaves_out_the_table():
    rows = [
        Finding(arm="a", load_seconds=2.0, speedup=None),
        Finding(arm="b", load_seconds=None, speedup=None),
    ]
    report = Report(rows=rows[:1])
    report.table("Title", rows, arm="who")
    assert report.shown == ["\nTitle", [("", "who", "load"), ("", "a", "2.00 s"), ("", "b", "-")]]
    assert plain(report) == {"rows": [{"arm": "a", "load_seconds": 2.0, "speedup": None}]}


def test_a_number_that_one_round_lacks_has_no_figure():
    rounds = iter([Finding(a=9, b=9), Finding(a=1, b=1), Finding(a=3, b=None)])
    assert Rounds(2).findings("", {"arm": rounds.__next__}) == {
        "arm": Finding(a=Figure(2, 1, 3, (1, 3)), b=None)
    }
