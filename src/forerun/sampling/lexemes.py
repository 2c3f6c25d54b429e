"""GBNF as llguidance's Lark, in which it matters what is a lexeme.

A lexeme is far faster than a rule, but it takes every character that it can and gives none back. Were the
space in `space "\\n"` a lexeme, the newline could never come. So a part with no recursion becomes a lexeme
only where no character that may follow it could also continue it.
"""

import json
from functools import reduce
from typing import NamedTuple

from forerun.errors import GrammarError
from forerun.sampling.gbnf import Characters, Group, Item, Literal, Repeat, Use, parse

_OTHER = 128  # in a set of characters, the one bit for all that are not ASCII
_MOST_WORK = 1_000_000  # visits to items


class _Edges(NamedTuple):
    """Sets of characters, as bits. They may hold too many, and never too few."""

    empty: bool = False  # it matches the empty text
    first: int = 0
    more: int = 0  # may continue a whole match
    every: int = 0


_NOTHING = _Edges(empty=True)


def to_lark(gbnf: str) -> str:
    return _Writer(parse(gbnf)).write()


class _Writer:
    def __init__(self, rules: dict[str, Group]) -> None:
        if "root" not in rules:
            raise GrammarError("the grammar has no rule named root; GBNF starts there")
        self._rules = rules
        self._numbers = {name: n for n, name in enumerate(rules)}
        self._regular: dict[Item, bool] = {}
        self._edges: dict[Item, _Edges] = {}
        self._follows: dict[str, int] = {}  # what may come after each rule that is no lexeme
        self._stale: dict[str, None] = {}  # those to write, or to write again
        self._lexemes: dict[Item, str] = {}
        self._lines: dict[str, str] = {}
        self._work = 0

    def write(self) -> str:
        root = Use("root")
        self._measure(root)
        while self._remeasure():
            pass
        self._lines["start"] = self._in_rule(root, 0)
        while self._stale:
            name, _ = self._stale.popitem()
            self._lines[f"r{self._numbers[name]}"] = self._choice(self._rules[name], self._follows[name])
        return "\n".join(f"{name}: {line}" for name, line in self._lines.items())

    def _measure(self, item: Item) -> bool:
        """Whether it is free of recursion. Its edges are final only if so."""
        if item not in self._regular:
            self._regular[item] = False  # as it is for whatever leads back here
            below = [self._measure(x) for x in self._below(item)]
            self._regular[item], self._edges[item] = all(below), self._edges_of(item)
        return self._regular[item]

    def _remeasure(self) -> bool:
        before = self._edges.copy()
        for item in before:
            self._spend()
            if not self._regular[item]:
                self._edges[item] = self._edges_of(item)._replace(more=0)
        return self._edges != before

    def _below(self, item: Item) -> list[Item]:
        if isinstance(item, Use):
            if item.rule not in self._rules:
                raise GrammarError(f"the grammar uses the rule {item.rule}, and does not define it")
            return [self._rules[item.rule]]
        if isinstance(item, Group):
            return [x for items in item.alternatives for x in items]
        return [item.item] if isinstance(item, Repeat) else []

    def _edges_of(self, item: Item) -> _Edges:
        def known(x: Item) -> _Edges:
            return self._edges.get(x, _Edges())

        if isinstance(item, Literal):
            bits = [1 << min(ord(x), _OTHER) for x in item.text]
            return _Edges(False, bits[0], 0, sum(set(bits))) if bits else _NOTHING
        if isinstance(item, Characters):
            held = 0
            for low, high in item.ranges:
                held |= (2 << min(high, _OTHER)) - (1 << min(low, _OTHER))
            held = ~held % (1 << _OTHER) | 1 << _OTHER if item.negated else held
            return _Edges(False, held, 0, held)
        if isinstance(item, Use):
            return known(self._rules[item.rule])
        if isinstance(item, Group):
            return reduce(_either, (reduce(_then, map(known, x), _NOTHING) for x in item.alternatives))
        once = known(item.item)
        if item.high != 1:
            once = _then(once, once if item.low == item.high else _either(once, _NOTHING))
        return once if item.low else _either(once, _NOTHING)

    def _in_rule(self, item: Item, follow: int) -> str:
        self._spend()
        if isinstance(item, Group):
            return f"({self._choice(item, follow)})"
        if isinstance(item, Use | Repeat) and self._regular[item] and not self._edges[item].more & follow:
            return self._lexeme(self._rules[item.rule] if isinstance(item, Use) else item)
        if isinstance(item, Use):
            known = self._follows.get(item.rule)
            if known is None or follow & ~known:
                self._follows[item.rule], self._stale[item.rule] = follow | (known or 0), None
            return f"r{self._numbers[item.rule]}"
        if isinstance(item, Repeat):
            again = 0 if item.high == 1 else self._edges[item.item].first
            return _counted(self._in_rule(item.item, follow | again), item)
        return self._in_lexeme(item)

    def _choice(self, group: Group, follow: int) -> str:
        alternatives = []
        for items in group.alternatives:
            words, after = [], follow
            for item in reversed(items):
                words.append(self._in_rule(item, after))
                edges = self._edges[item]
                after = edges.first | (after if edges.empty else 0)
            alternatives.append(" ".join(reversed(words)) or '""')
        return " | ".join(alternatives)

    def _lexeme(self, item: Item) -> str:
        if item not in self._lexemes:
            name = self._lexemes[item] = f"L{len(self._lexemes)}"
            self._lines[name] = self._in_lexeme(item)
        return self._lexemes[item]

    def _in_lexeme(self, item: Item) -> str:
        if isinstance(item, Literal):
            return json.dumps(item.text, ensure_ascii=False).replace("\x7f", r"\u007f")
        if isinstance(item, Characters):
            ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in item.ranges)
            return f"/[{'^' * item.negated}{ranges}]/"
        if isinstance(item, Use):
            return self._lexeme(self._rules[item.rule])
        if isinstance(item, Repeat):
            return _counted(self._in_lexeme(item.item), item)
        alternatives = [" ".join(map(self._in_lexeme, items)) or '""' for items in item.alternatives]
        return f"({' | '.join(alternatives)})"

    def _spend(self) -> None:
        self._work += 1
        if self._work > _MOST_WORK:
            raise GrammarError("the grammar has too many rules that lead to each other; simplify it")


def _then(a: _Edges, b: _Edges) -> _Edges:
    every = a.every | b.every
    more = every if a.more & b.first else b.more | (a.more if b.empty else 0)
    return _Edges(a.empty and b.empty, a.first | (b.first if a.empty else 0), more, every)


def _either(a: _Edges, b: _Edges) -> _Edges:
    empty, first, every = a.empty or b.empty, a.first | b.first, a.every | b.every
    return _Edges(empty, first, every if a.first & b.first else a.more | b.more | first * empty, every)


def _counted(word: str, repeat: Repeat) -> str:
    word = f"({word})" if isinstance(repeat.item, Repeat) else word  # no count may follow another
    return f"{word}{{{repeat.low},{repeat.high or ''}}}"
