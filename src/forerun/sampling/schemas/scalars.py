"""Lark expressions for a schema's numbers, strings, booleans and null."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from forerun.sampling.schemas.keywords import BOUNDS
from forerun.sampling.schemas.lark import escaped, literal
from forerun.sampling.schemas.numbers import scientific
from forerun.sampling.schemas.rules import LarkRules
from forerun.sampling.schemas.shapes import ValueShape
from forerun.sampling.schemas.strings import FORMATS, Limits, StringStyle
from forerun.sampling.schemas.syntax import Syntax

_INTEGER = r"-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"


class ScalarRules:
    def __init__(self, rules: LarkRules, syntax: Syntax) -> None:
        self._rules, self._syntax = rules, syntax

    def number(self, shape: ValueShape) -> str:
        stated = [{word: x} for word in (*BOUNDS, "multipleOf") for x in shape.stated(word)]
        while stated:
            kind = "integer" if shape.whole else "number"
            merged = {word: x for one in stated for word, x in one.items()}
            schema = {"type": kind, **(merged if len(merged) == len(stated) else {"allOf": stated})}
            body = "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})
            # Most are small whole bounds, which need no trip to the compiler.
            plain = len(merged) == len(stated) and merged.keys() <= set(BOUNDS[:2])
            if plain and all(type(x) is int and abs(x) < 1 << 53 for x in merged.values()):
                fault = "" if merged.get("minimum", -math.inf) <= merged.get("maximum", math.inf) else None
            else:
                fault = self._rules.tried(body, terminal=False)
            if not fault:
                if fault is None:
                    return ""
                powers = "" if shape.whole else scientific(stated)
                return self._rules.either(
                    [self._rules.define(body), powers and self._rules.define(f"/{powers}/", terminal=True)]
                )
            # The least likely to matter goes first: a step, and then the farthest bound.
            stated.sort(key=lambda one: ("multipleOf" in one, *(abs(Fraction(x)) for x in one.values())))
            self._rules.ease(f"{next(iter(stated.pop()))} ({fault})")
        return self._rules.define(f"/{_INTEGER if shape.whole else _NUMBER}/", terminal=True)

    def quotings(self) -> list[StringStyle]:
        syntax = self._syntax
        if syntax.marker:
            return [
                StringStyle(marker=syntax.marker * (syntax.marker_token is None), end=escaped(syntax.marker))
            ]
        return [StringStyle(quote, python="'" in syntax.quotes) for quote in syntax.quotes]

    def marked(self, terminal: str) -> str:
        token = self._syntax.marker_token
        return terminal if token is None or not terminal else f"<[{token}]> {terminal} <[{token}]>"

    def string(self, shapes: Sequence[ValueShape]) -> str:
        texts = [x for shape in shapes for quoting in self.quotings() for x in self.texts(shape, quoting)]
        return self.marked(self._rules.either(texts, terminal=True))

    def limits(self, shape: ValueShape) -> Limits:
        for name in shape.stated("format"):
            if name not in FORMATS:
                self._rules.ease(f"format ({name!r:.60})")
        for source, pattern in zip(
            dict.fromkeys(shape.stated("pattern")), shape.limits.patterns, strict=False
        ):
            if not pattern.exact:
                self._rules.ease(f"pattern (a part of {source!r:.60})")
        return shape.limits if self._rules.patterned else replace(shape.limits, patterns=())

    def texts(self, shape: ValueShape, quoting: StringStyle) -> list[str]:
        if shape.values is not None:
            return quoting.constants(shape.values)
        limits = self.limits(shape)
        if limits.most is not None and limits.least > limits.most:
            return []
        while limits.patterns:
            self._rules.risky |= bool(shape.stated("pattern"))
            regexes = sum(len(x.wanted) + len(x.unwanted) for x in limits.patterns)
            if regexes <= 1 and not limits.least and limits.most is None:
                break
            if (fault := self._rules.tried(quoting.terminal(limits), terminal=True)) is None:
                return []
            if not fault:
                break
            self._rules.ease(f"pattern, format and length together ({fault})")
            sized = limits.least or limits.most is not None
            limits = Limits(patterns=limits.patterns if sized else limits.patterns[:-1])
        return [self._rules.define(quoting.terminal(limits), terminal=True)]


def literals(shape: ValueShape, *syntaxes: Syntax) -> list[str]:
    """The literals for null, true, false and listed numbers."""
    values, words = shape.values, []
    if shape.kind == "null":
        words = [word for syntax in syntaxes for word in syntax.null]
    elif shape.kind == "boolean":
        truths = values or [True, False]
        words = [word for syntax in syntaxes for x in truths for word in (syntax.true if x else syntax.false)]
    elif shape.kind == "number" and values:
        words = [*map(json.dumps, values), *(str(int(x)) for x in values if x == int(x))]
    return list(map(literal, dict.fromkeys(words)))
