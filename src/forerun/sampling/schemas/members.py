"""Lark rules for a set of members that may come in any order.

They are llguidance's parametric rules, whose one parameter of 64 bits remembers what has been written:
a bit for each member, the required ones first, and then the counters that are needed.
"""

from collections.abc import Sequence
from typing import NamedTuple

_BITS = 64
_TALLY = 16  # bits that count the required members for which no bit is left
_NOTHING = '("" | "")'  # llguidance panics at an alternative that only changes the parameter


class Member(NamedTuple):
    expression: str  # in Lark
    required: bool


def member_rules(
    rule: str,
    members: Sequence[Member],
    separator: str = "",
    others: str = "",
    *,
    least: int = 0,
    most: int | None = None,
    strict: bool = False,
    empty: bool = True,
) -> str:
    """Each member at most once, among any number of `others`. The caller sees that the counts can be met.

    An optional member that gets no bit may repeat. Required ones that get none are only counted,
    so `strict` holds them to their order. Without `empty` it is left to the caller to allow no member at all,
    and there are no rules if nothing else is allowed.
    """
    required = [member.expression for member in members if member.required]
    optional = [member.expression for member in members if not member.required]
    fewest = max(least - len(required), 0)
    room = None if most is None or (most >= len(members) and not others) else most - len(required)
    if room == 0:
        optional, others, room = [], "", None
    top = _BITS - (room or fewest).bit_length()
    count = f"[{top}:{_BITS}]"  # of the members that are not required
    flags = top if len(required) <= top else top - _TALLY
    tally = f"[{flags}:{top}]"
    flagged, late = (required + optional)[:flags], required[flags:]
    loose = " | ".join(filter(None, [*(required + optional)[max(flags, len(required)) :], others]))
    # `_n` is the next member, `_x` one that may repeat, and `_m`, `_c` and `_e` what follows a member.
    rules = [f"{rule}_x: {loose}"] if loose else []
    # Right recursion costs the parser an item for each member written, so where it can be, `_x` is a loop.
    looped = bool(loose) and top == _BITS
    if not flagged and top == _BITS:
        starts = ['""'] * empty + [f"{rule}_x ({separator} {rule}_x)*"] * looped
        return "\n".join([f"{rule}: {' | '.join(starts)}", *rules]) if starts else ""
    complete = _all(
        f"is_ones([0:{len(required) - len(late)}])" if required else "",
        f"eq({tally}, {len(late)})" if late else "",
    )

    def onward(uncounted: int) -> str:
        """The end, or a separator if something is left to write after it."""
        more = _all(
            "" if loose and not looped else f"not(is_ones([0:{len(flagged)}]))",
            f"lt({count}, {room - uncounted})" if room else "",
        )
        enough = _all(complete, f"ge({count}, {fewest - uncounted})" if fewest else "")
        step = f"{separator or _NOTHING} {rule}_n::incr({count})" if uncounted else f"{separator} {rule}_n::_"
        more = f"or(not({complete}), {more})" if more and complete else more
        return " | ".join([_when('""', enough), _when(step, more)])

    has_room = f"lt({count}, {room})" if room else ""
    after = f"{rule}_c" if top < _BITS else f"{rule}_m"
    steps = [
        _when(f"{member} {rule}_m::set_bit({n})", f"bit_clear({n})")
        if n < len(required)
        else _when(f"{member} {after}::set_bit({n})", _all(f"bit_clear({n})", has_room))
        for n, member in enumerate(flagged)
    ]
    for n, member in enumerate(late):
        due = f"eq({tally}, {n})" if strict else f"lt({tally}, {len(late)})"
        steps.append(_when(f"{member} {rule}_m::incr({tally})", due))
    starts = [f"{rule}_n::0x0"] + ['""'] * (empty and not required and not fewest)
    if looped:
        starts.append(f"{rule}_x {rule}_m::0x0")
        rules += [f"{rule}_m::_ : ({separator} {rule}_x)* {rule}_e::_", f"{rule}_e::_ : {onward(0)}"]
    else:
        steps += [_when(f"{rule}_x {after}::_", has_room)] * bool(loose)
        rules.append(f"{rule}_m::_ : {onward(0)}")
    if top < _BITS:
        # One step changes one field. A rule that only counted would be empty, and llguidance would skip it.
        rules.append(f"{rule}_c::_ : {onward(1)}")
    return "\n".join([f"{rule}: {' | '.join(starts)}", f"{rule}_n::_ : {' | '.join(steps)}", *rules])


def _all(first: str, second: str) -> str:
    return f"and({first}, {second})" if first and second else first or second


def _when(expression: str, condition: str) -> str:
    return f"{expression} %if {condition}" if condition else expression
