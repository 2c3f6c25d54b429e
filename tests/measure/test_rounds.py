from functools import partial

from forerun.measure.rounds import Figure, Rounds


def test_arms_rotate_and_the_warm_up_is_not_counted():
    order = []

    def arm(name):
        order.append(name)
        return len(order)

    results = Rounds(3).run("title", {name: partial(arm, name) for name in "abc"})
    assert "".join(order) == "abc" + "bca" + "cab" + "abc"
    assert results == {"a": [6, 8, 10], "b": [4, 9, 11], "c": [5, 7, 12]}


def test_a_figure_is_the_median_with_its_spread():
    assert Figure.of([3, 100, 1]) == Figure(3, 1, 100, (3, 100, 1))


def test_a_slow_round_cancels_out_of_a_ratio():
    ratio = Figure.of([10, 2, 8]).over(Figure.of([5, 1, 4]))
    assert (ratio.low, ratio.high) == (2, 2)
