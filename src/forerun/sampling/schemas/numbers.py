"""Bounded numbers with an exponent, which llguidance leaves out: it would cut 1e-5 short at 1."""

import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import groupby

BOUND_TESTS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_MOST_POWER = 30


def scientific(keywords: Sequence[Mapping[str, float]]) -> str:
    """A regex for numbers such as 2.5e-07 that fit these keywords. It is empty if it finds none.

    Next to a bound it has only numbers of one digit.
    """
    bounds = tuple(pair for keyword in keywords for pair in keyword.items())
    return _within(bounds) if all(word in BOUND_TESTS for word, _ in bounds) else ""


@lru_cache(maxsize=256)
def _within(bounds: tuple[tuple[str, float], ...]) -> str:
    tests = [(BOUND_TESTS[word], Fraction(str(bound))) for word, bound in bounds]

    def mantissas(sign: int, power: int) -> str:
        unit = sign * Fraction(10) ** power
        fitting = [n for n in range(1, 11) if all(test(n * unit, bound) for test, bound in tests)]
        inner = "".join(str(n) for n in fitting if n + 1 in fitting)
        last = "".join(str(n) for n in fitting if n + 1 not in fitting and n < 10)
        return "|".join([rf"[{inner}](\.[0-9]+)?"] * bool(inner) + [rf"[{last}](\.0+)?"] * bool(last))

    ways = []
    for sign in (1, -1):
        for mark, powers in (("-", range(-1, -_MOST_POWER - 1, -1)), (r"\+?", range(_MOST_POWER + 1))):
            for digits, run in groupby([(mantissas(sign, n), abs(n)) for n in powers], lambda pair: pair[0]):
                exponents = "|".join(str(n) for _, n in run)
                ways += [f"{'-' * (sign < 0)}({digits})[eE]{mark}0?({exponents})"] * bool(digits)
    return "|".join(ways)
