"""Lark rules for the values of a JSON Schema, with an object's members in any order at any depth.

llguidance's `%json` holds members to the schema's order, so a model that skips one can never come back to it.
It also refuses a whole schema for one keyword. Here it is left only the numbers with bounds.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

from pydantic_core import SchemaError

from forerun.sampling.schemas.keywords import BOUNDS
from forerun.sampling.schemas.lark import ANY, escaped, literal
from forerun.sampling.schemas.members import Member, member_rules
from forerun.sampling.schemas.numbers import scientific
from forerun.sampling.schemas.patterns import Pattern
from forerun.sampling.schemas.reading import TOO_LARGE, Schema, Unenforceable
from forerun.sampling.schemas.shapes import Parts, Shapes, ValueShape
from forerun.sampling.schemas.strings import FORMATS, Limits, StringStyle
from forerun.sampling.schemas.syntax import JSON, PYTHON, ArgumentTags, Syntax
from forerun.sampling.schemas.widths import TOO_WIDE, Widths

Check = Callable[[str], str]  # why a Lark grammar cannot be compiled or allows no text; or nothing

UNSUPPORTED = "this is not supported"
_MOST_TEXT = 1_500_000  # characters of rules
_MOST_CHECKS = 400  # each is a trip to the compiler's process
_MOST_KEY_CLASSES = 12  # that patternProperties may divide an object's keys into
_INTEGER = r"-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_NOT_IN_BARE_KEY = r"\s" + escaped("\"'{}[]()<>,:=")
# Where keys are data, as in Gemma's objects, all but their first character can be nearly anything.
_SPACED_KEY = StringStyle(banned=escaped("\n\r\t{}<>,:"), unfit=rf"[{_NOT_IN_BARE_KEY}]{ANY}|{ANY}\s")
_NOTHING_FITS = ("NoExtension", "allows no token", "Unsatisfiable")


def value_rules(
    rule: str,
    schema: Schema,
    syntax: Syntax = JSON,
    *,
    check: Check,
    strict: bool = False,
    outer: Syntax | None = None,
) -> str:
    """Rules for one value. Each name that they define starts with `rule`.

    What cannot be enforced is left out, or raises Unenforceable if `strict`.
    `outer` is the syntax of the outermost object, such as a Python call's.
    """
    return RuleWriter(rule, schema, syntax, check, strict).write(outer)


def tagged_rules(
    rule: str,
    schema: Schema,
    tags: ArgumentTags,
    syntax: Syntax = JSON,
    *,
    check: Check,
    strict: bool = False,
) -> str:
    """Rules for an object's members, each between tags. Values other than strings are in `syntax`."""
    return RuleWriter(rule, schema, syntax, check, strict).write(tags)


@lru_cache(maxsize=1024)
def _fault(check: Check, rules: str) -> str:
    return check(rules)


class RuleWriter:
    """Its private methods return Lark expressions, or nothing where no value fits."""

    def __init__(self, rule: str, root: Schema, syntax: Syntax, check: Check, strict: bool) -> None:
        self._rule, self._syntax, self._check, self._strict = rule, syntax, check, strict
        self._root = root
        self._shapes = Shapes(root, self._ease, exclusive=strict)
        self._widths = Widths(self._shapes)
        self._patterned = True  # whether patterns are enforced
        self._checks = 0
        self._start()
        self.eased: dict[str, None] = {}  # what was left out
        self.spent_patterns = False  # some object's patternProperties leave no key to write

    def write(self, outer: Syntax | ArgumentTags | None = None) -> str:
        try:
            text = self._written(outer)
            if self._risky and (fault := self._check(f"start: {self._rule}\n{text}")):
                self._ease(f"pattern ({fault})")
                self._patterned = False
                self._start()
                text = self._written(outer)
        except RecursionError as error:
            raise Unenforceable("it is nested too deeply") from error
        except SchemaError as error:
            raise Unenforceable(f"{TOO_LARGE}: a pattern repeats too much") from error
        return text

    def _start(self) -> None:
        self._lines: list[str] = []
        self._size = self._count = 0
        self._names: dict[object, str] = {}  # by what they define
        self._values: dict[frozenset[int], str | None] = {}  # None while it is being written
        self._risky = False

    def _written(self, outer: Syntax | ArgumentTags | None) -> str:
        if outer is None:
            body = self._value((self._root,))
        else:
            body = self._either(
                [self._object(x, outer) for x in self._narrow((self._root,)) if x.kind == "object"]
            )
        if not body:
            raise Unenforceable("no value fits it")
        self._shapes.prove_exclusive()
        return "\n".join([f"{self._rule}: {body}", *self._lines])

    def _ease(self, what: str) -> None:
        if self._strict:
            raise Unenforceable(f"{UNSUPPORTED}: {what}")
        self.eased[what] = None

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line)
        if self._size > _MOST_TEXT:
            raise Unenforceable(f"{TOO_LARGE}: its grammar has over {_MOST_TEXT} characters")

    def _fresh(self) -> str:
        self._count += 1
        return f"{self._rule}_{self._count}"

    def _define(self, body: str, terminal: bool = False, options: str = "") -> str:
        if (key := (body, terminal, options)) not in self._names:
            self._names[key] = name = self._fresh().upper() if terminal else self._fresh()
            self._add(f"{name}{options}: {body}")
        return self._names[key]

    def _either(self, choices: Sequence[str], terminal: bool = False) -> str:
        kept = list(dict.fromkeys(filter(None, choices)))
        if len(kept) == 1 and (kept[0].isidentifier() or not terminal):
            return kept[0]
        return self._define(" | ".join(kept), terminal) if kept else ""

    def _tried(self, body: str, terminal: bool) -> str | None:
        """Why the compiler refuses it; None if it matches nothing."""
        self._checks += 1
        if self._checks > _MOST_CHECKS:
            return f"there are over {_MOST_CHECKS} to check"
        fault = _fault(self._check, f"start: IT\nIT: {body}" if terminal else f"start: {body}")
        return None if any(words in fault for words in _NOTHING_FITS) else fault

    def _value(self, parts: Parts) -> str:
        key = self._shapes.key(parts)
        if key in self._values:
            if (known := self._values[key]) is None:  # it holds itself
                known = self._values[key] = self._fresh()
            return known
        self._values[key] = None
        body = self._choice(self._narrow(parts))
        if name := self._values[key]:
            if not body:
                self._ease("$ref (it leads to a recursive schema that no value fits)")
            self._add(f"{name}: {body or self._value(())}")
        self._values[key] = name or body
        return name or body

    def _narrow(self, parts: Parts) -> list[ValueShape]:
        """The shapes, or any array and any object in place of too many."""
        shapes = self._shapes.of(parts)
        if not self._widths.is_at_fault(parts):
            return shapes
        if self._strict:
            raise Unenforceable(TOO_WIDE)
        self._ease(TOO_WIDE)
        kinds = [kind for kind in ("array", "object") if any(x.kind == kind for x in shapes)]
        return [x for x in shapes if x.kind not in kinds] + [ValueShape(kind, ()) for kind in kinds]

    def _choice(self, shapes: Sequence[ValueShape]) -> str:
        # Scalars share one terminal, which costs the parser one item however many there are.
        words = [word for shape in shapes for word in _words(shape, self._syntax)]
        choices = [
            self._either(words, terminal=True),
            self._string([x for x in shapes if x.kind == "string"]),
        ]
        for shape in shapes:
            if shape.kind == "object":
                choices.append(self._object(shape, self._syntax))
            elif shape.kind == "array":
                choices.append(self._array(shape))
            elif shape.kind == "number" and shape.values is None:
                choices.append(self._number(shape))
        return self._either(choices)

    def _number(self, shape: ValueShape) -> str:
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
                fault = self._tried(body, terminal=False)
            if not fault:
                if fault is None:
                    return ""
                powers = "" if shape.whole else scientific(stated)
                return self._either(
                    [self._define(body), powers and self._define(f"/{powers}/", terminal=True)]
                )
            # The least likely to matter goes first: a step, and then the farthest bound.
            stated.sort(key=lambda one: ("multipleOf" in one, *(abs(Fraction(x)) for x in one.values())))
            self._ease(f"{next(iter(stated.pop()))} ({fault})")
        return self._define(f"/{_INTEGER if shape.whole else _NUMBER}/", terminal=True)

    def _quotings(self) -> list[StringStyle]:
        syntax = self._syntax
        if syntax.marker:
            return [
                StringStyle(marker=syntax.marker * (syntax.marker_token is None), end=escaped(syntax.marker))
            ]
        return [StringStyle(quote, python="'" in syntax.quotes) for quote in syntax.quotes]

    def _marked(self, terminal: str) -> str:
        token = self._syntax.marker_token
        return terminal if token is None or not terminal else f"<[{token}]> {terminal} <[{token}]>"

    def _string(self, shapes: Sequence[ValueShape]) -> str:
        texts = [x for shape in shapes for quoting in self._quotings() for x in self._texts(shape, quoting)]
        return self._marked(self._either(texts, terminal=True))

    def _limits(self, shape: ValueShape) -> Limits:
        for name in shape.stated("format"):
            if name not in FORMATS:
                self._ease(f"format ({name!r:.60})")
        for source, pattern in zip(
            dict.fromkeys(shape.stated("pattern")), shape.limits.patterns, strict=False
        ):
            if not pattern.exact:
                self._ease(f"pattern (a part of {source!r:.60})")
        return shape.limits if self._patterned else replace(shape.limits, patterns=())

    def _texts(self, shape: ValueShape, quoting: StringStyle) -> list[str]:
        if shape.values is not None:
            return quoting.constants(shape.values)
        limits = self._limits(shape)
        if limits.most is not None and limits.least > limits.most:
            return []
        while limits.patterns:
            self._risky |= bool(shape.stated("pattern"))
            regexes = sum(len(x.wanted) + len(x.unwanted) for x in limits.patterns)
            if regexes <= 1 and not limits.least and limits.most is None:
                break
            if (fault := self._tried(quoting.terminal(limits), terminal=True)) is None:
                return []
            if not fault:
                break
            self._ease(f"pattern, format and length together ({fault})")
            sized = limits.least or limits.most is not None
            limits = Limits(patterns=limits.patterns if sized else limits.patterns[:-1])
        return [self._define(quoting.terminal(limits), terminal=True)]

    def _mark(self, syntax: Syntax, mark: str, before: bool = True, after: bool = True) -> str:
        return self._define(syntax.terminal(mark, before, after), terminal=True)

    def _array(self, shape: ValueShape) -> str:
        least, most = shape.span("Items")
        items: list[str] = []
        while len(items) <= shape.prefix and len(items) != most:
            if item := self._value(shape.item(len(items))):
                items.append(item)
            else:
                most = len(items)
        if most is not None and least > most:
            return ""
        comma = self._mark(self._syntax, self._syntax.comma)
        if any(shape.stated("uniqueItems")) and (most is None or most > 1):
            if distinct := self._distinct(shape):
                if least > len(distinct):
                    return ""
                inside = self._members(distinct, comma, "", (least, most))
                return self._enclosed(self._syntax, "[]", inside, empty=not least)
            self._ease("uniqueItems")
        body = ""
        if items and (most is None or most > len(items)):
            span = f"{{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
            body = f"({comma} {items[-1]}){span.replace('{0,}', '*')}"
        for n in reversed(range(len(items))):
            body = self._define(f"{comma if n else ''} {items[n]} {body}") + "?" * (n >= max(least, 1))
        return self._enclosed(self._syntax, "[]", body, empty=not least)

    def _enclosed(self, syntax: Syntax, brackets: Sequence[str], inside: str, empty: bool) -> str:
        """An empty one has no second space, in which a model could only go on to close it."""
        opening, closing = brackets
        ways = [f"{inside} {self._mark(syntax, closing, after=False)}"] * bool(inside) + [
            literal(closing)
        ] * empty
        return self._define(f"{self._mark(syntax, opening, before=False)} ({' | '.join(ways)})")

    def _distinct(self, shape: ValueShape) -> list[Member]:
        """An array's possible items, if they are few enough to be a set of members."""
        shapes = self._shapes.of(shape.item(0))
        if shape.prefix or any(x.values is None for x in shapes):
            return []
        singles = {(x.kind, value): replace(x, values=[value]) for x in shapes for value in x.values or ()}
        found = [self._choice([x]) for x in singles.values()] if len(singles) <= 56 else []
        return [Member(expression, False) for expression in found if expression]

    def _members(
        self,
        members: list[Member],
        separator: str,
        others: str,
        span: tuple[int, int | None],
        empty: bool = False,
    ) -> str:
        if (key := (*members, separator, others, span, empty)) not in self._names:
            name, (least, most) = self._fresh(), span
            rules = member_rules(
                name, members, separator, others, least=least, most=most, strict=self._strict, empty=empty
            )
            self._names[key] = rules and name
            self._add(rules)
        return self._names[key]

    def _object(self, shape: ValueShape, form: Syntax | ArgumentTags) -> str:
        if isinstance(form, ArgumentTags):
            quotings, unfit = [StringStyle(banned=escaped(form.banned))], form.banned
        elif form.bare_keys:
            quotings = [_SPACED_KEY if form.marker else StringStyle(banned=_NOT_IN_BARE_KEY)]
            unfit = f"{form.colon}<\n"
        else:
            quotings, unfit = self._quotings(), ""
        keys = [x for x in self._shapes.of(tuple(shape.stated("propertyNames"))) if x.kind == "string"]
        names = list(dict.fromkeys([*shape.names, *(name for x in keys for name in x.values or ())]))
        members = []
        for name in names:
            self._shapes.spend(1 + len(shape.key_patterns) + len(keys))
            if unfit and (not name or set(name) & set(unfit)):
                raise Unenforceable(f"this model's calls cannot spell the key {name!r:.80}")
            allowed = any(name in x.values if x.values else x.limits.allow(name) for x in keys)
            spelled = [x for quoting in quotings for x in quoting.constants([name])] if allowed else []
            key = spelled[0] if len(spelled) == 1 else self._either(spelled, terminal=True)
            if member := self._member(key, shape.member(name), form):
                members.append(Member(member, name in shape.required))
            elif name in shape.required:
                return ""
        free = [self._limits(x) for x in keys if x.values is None]
        if unfit:
            free = [replace(x, least=max(x.least, 1)) for x in free]
        others = " | ".join(self._others(shape, form, quotings, free, names))
        self.spent_patterns |= not others and any(
            self._shapes.of(shape.matched([x])) for x in shape.key_patterns
        )
        least, most = shape.span("Properties")
        if (least > len(members) and not others) or (
            most is not None and max(least, len(shape.required)) > most
        ):
            return ""
        if isinstance(form, ArgumentTags):
            return self._members(members, "", others, (least, most), empty=True)
        inside = self._members(members, self._mark(form, form.comma), others, (least, most))
        return self._enclosed(form, form.brackets, inside, empty=not least and not shape.required)

    def _others(
        self,
        shape: ValueShape,
        form: Syntax | ArgumentTags,
        quotings: list[StringStyle],
        free: list[Limits],
        names: list[str],
    ) -> Iterator[str]:
        """The members that the schema does not name, divided by the patterns that their keys match."""
        patterns = shape.key_patterns

        def key(inside: Sequence[str], outside: Sequence[str]) -> str:
            wanted = tuple(patterns[x] for x in inside)
            unwanted: list[Pattern] = [patterns[x] for x in outside if patterns[x].exact]
            return " | ".join(
                f"({quoting.terminal(replace(x, patterns=x.patterns + wanted), unwanted, names)})"
                for x in free
                for quoting in quotings
            )

        def occurs(inside: Sequence[str], outside: Sequence[str]) -> bool:
            if fault := self._tried(key(inside, outside), terminal=True):
                raise Unenforceable(fault)
            return fault is not None

        if not free:
            return
        for source, pattern in patterns.items():
            if not pattern.exact:
                self._ease(f"pattern (a part of {source!r:.60})")
        classes: list[tuple[tuple[str, ...], tuple[str, ...]]] = [((), ())]
        try:
            if not patterns and any(x.patterns or x.most is not None for x in free) and not occurs((), ()):
                return
            for source in patterns:
                split = [x for a, b in classes for x in (((*a, source), b), (a, (*b, source)))]
                classes = [x for x in split if occurs(*x)]
                if len(classes) > _MOST_KEY_CLASSES or not self._patterned:
                    raise Unenforceable("they divide the keys in too many ways")
        except Unenforceable as error:
            # Any key may then have the value of any pattern.
            self._ease(f"patternProperties or propertyNames ({error})")
            free = [Limits(x.least) for x in free]
            spelled = self._define(key((), ()), terminal=True)
            yield from filter(
                None, (self._member(spelled, shape.matched(x), form) for x in [(), *zip(patterns)])
            )
            return
        self._risky |= bool(patterns)
        for inside, outside in classes:
            if self._shapes.of(parts := shape.matched(inside)):
                yield from filter(None, [self._member(self._define(key(inside, outside), True), parts, form)])

    def _member(self, key: str, parts: Parts, form: Syntax | ArgumentTags) -> str:
        value = self._tagged(parts, form) if isinstance(form, ArgumentTags) else self._value(parts)
        if not key or not value:
            return ""
        if isinstance(form, ArgumentTags):
            return f"{form.before_key} {key} {form.after_key} {value}"
        if form.bare_keys and form.marker:  # the lexer would take a space for the key's, and not go back
            key = self._define(f"{key} / {{0,8}}/", terminal=True)
        return f"{key if form.bare_keys else self._marked(key)} {self._mark(form, form.colon)} {value}"

    def _tagged(self, parts: Parts, tags: ArgumentTags) -> str:
        """A value and its end. A string has no quotes, so where any string will do, any text will."""
        shapes, space = self._narrow(parts), self._syntax.space
        strings = [x for x in shapes if x.kind == "string"]
        ending = tags.end if isinstance(tags.end, str) else ""
        token, nested = "" if ending else f"<[{tags.end}]>", ""
        if any(x.values is None and self._limits(x) == Limits() for x in strings):
            text, rest = f"/{ANY}/", ""
            nested = self._nested(tags, ending) if tags.unsure else ""
        else:
            text = self._either([x for y in strings for x in self._texts(y, StringStyle(end=ending))], True)
            if text and tags.padded:  # a newline at an edge is read as markup wherever it can be
                text = rf'"\n" {text} "\n" | "\n"? ({text} & ~/\n{ANY}|{ANY}\n/) "\n"?'
            words = " | ".join(x for shape in shapes for x in _words(shape, self._syntax, PYTHON))
            text = self._either([text, words and f"/{space}/ ({words}) /{space}/"], terminal=True)
            rest = self._choice(
                [x for x in shapes if x.kind in ("number", "array", "object") and not x.values]
            )
        if text:
            text = f"{text} {token}" if token else self._define(f"{text} /{ending}/", options="[lazy]")
        return self._either([text, nested, rest and f"/{space}/ {rest} /{space}(?:{ending})/ {token}"])

    def _nested(self, tags: ArgumentTags, ending: str) -> str:
        """A string that holds its own closing tag, and its end."""
        first = self._define(f"/{tags.unsure}/", options="[lazy]")
        # The "<" that finishes one end may start the next.
        onward = f"/(?:{ANY}<)?{ending.removeprefix(escaped('<'))}/ & ~/(?:{tags.markup}){ANY}/"
        return f"{first} {self._define(self._define(onward, terminal=True), options='[lazy]')}*"


def _words(shape: ValueShape, *syntaxes: Syntax) -> list[str]:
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
