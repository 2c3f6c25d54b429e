"""Sets of members, against a plain count of each sequence."""

import random
from itertools import product

import pytest
from sampling.schemas.bytewise import Language

from forerun.sampling.schemas.members import Member, member_rules


@pytest.mark.parametrize("separator", [",", ""])
@pytest.mark.parametrize("others", ["", "x"])
@pytest.mark.parametrize(
    ("required", "optional"), [("", ""), ("a", ""), ("", "bc"), ("a", "bc"), ("ad", "b")]
)
def test_just_the_sequences_that_keep_the_counts_are_allowed(required, optional, others, separator):
    members = [Member(f'"{x}"', x in required) for x in optional + required]
    for least, most in product(range(4), [None, 0, 1, 2, 3]):
        if max(least, len(required)) > min(9 if most is None else most, 9 if others else len(members)):
            continue
        rules = member_rules("it", members, separator and '","', others and '"x"', least=least, most=most)
        language = Language(rules)
        for row in (row for n in range(5) for row in product(required + optional + "x", repeat=n)):
            fits = least <= len(row) <= (9 if most is None else most) and (others or "x" not in row)
            fits = fits and set(required) <= set(row) and all(row.count(x) < 2 for x in required + optional)
            assert (separator.join(row) in language) == bool(fits), (row, least, most)
        for seed in range(4):
            language.sample(seed, 20)


@pytest.mark.parametrize(("required", "optional"), [(0, 64), (64, 0), (3, 150), (64, 1), (65, 0), (130, 20)])
def test_more_members_than_bits_come_in_any_order_and_none_that_is_required_is_missed(required, optional):
    names = [f"m{n};" for n in range(required + optional)]
    members = [Member(f'"{name}"', n < required) for n, name in enumerate(names)]
    language = Language(member_rules("it", members, '","'))
    shuffled = random.Random(0).sample(names, len(names))
    assert ",".join(shuffled) in language
    assert ",".join([*shuffled, names[0]]) not in language
    for missing in names[:required]:
        assert ",".join(x for x in shuffled if x != missing) not in language


def test_strict_lets_no_repeat_stand_in_for_a_required_member():
    names = [f"m{n};" for n in range(70)]
    language = Language(member_rules("it", [Member(f'"{x}"', True) for x in names], strict=True))
    assert "".join(names[47::-1] + names[48:]) in language
    assert "".join([*names[:-1], names[-2]]) not in language
