"""Lark rules for the values of a JSON Schema, with an object's members in any order at any depth.

llguidance's `%json` holds members to the schema's order, so a model that skips one can never come back to it.
It also refuses a whole schema for one keyword. Here it is left only the numbers with bounds.
"""

from collections.abc import Sequence
from dataclasses import replace

from pydantic_core import SchemaError

from forerun.sampling.schemas.lark import ANY, escaped
from forerun.sampling.schemas.members import Member
from forerun.sampling.schemas.objects import ObjectRules
from forerun.sampling.schemas.reading import TOO_LARGE, Schema, Unenforceable
from forerun.sampling.schemas.rules import Check, LarkRules
from forerun.sampling.schemas.scalars import ScalarRules, literals
from forerun.sampling.schemas.shapes import Parts, Shapes, ValueShape
from forerun.sampling.schemas.strings import Limits, StringStyle
from forerun.sampling.schemas.syntax import JSON, PYTHON, ArgumentTags, Syntax
from forerun.sampling.schemas.widths import TOO_WIDE, Widths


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


class RuleWriter:
    """Its private methods return Lark expressions, or nothing where no value fits."""

    def __init__(self, rule: str, root: Schema, syntax: Syntax, check: Check, strict: bool) -> None:
        self._rule, self._root, self._syntax, self._check = rule, root, syntax, check
        self._rules = LarkRules(rule, check, strict)
        self._shapes = Shapes(root, self._rules.ease, exclusive=strict)
        self._widths = Widths(self._shapes)
        self._scalars = ScalarRules(self._rules, syntax)
        self._objects = ObjectRules(self._rules, self._scalars, self._shapes, self._value, self._tagged)
        self._values: dict[frozenset[int], str | None] = {}  # None while it is being written
        self.eased = self._rules.eased

    @property
    def spent_patterns(self) -> bool:
        return self._objects.spent_patterns

    def write(self, outer: Syntax | ArgumentTags | None = None) -> str:
        try:
            text = self._written(outer)
            if self._rules.risky and (fault := self._check(f"start: {self._rule}\n{text}")):
                self._rules.ease(f"pattern ({fault})")
                self._rules.patterned = False
                self._rules.clear()
                self._values.clear()
                text = self._written(outer)
        except RecursionError as error:
            raise Unenforceable("it is nested too deeply") from error
        except SchemaError as error:
            raise Unenforceable(f"{TOO_LARGE}: a pattern repeats too much") from error
        return text

    def _written(self, outer: Syntax | ArgumentTags | None) -> str:
        if outer is None:
            body = self._value((self._root,))
        else:
            body = self._rules.either(
                [self._objects.write(x, outer) for x in self._narrow((self._root,)) if x.kind == "object"]
            )
        if not body:
            raise Unenforceable("no value fits it")
        self._shapes.prove_exclusive()
        return "\n".join([f"{self._rule}: {body}", *self._rules.lines])

    def _value(self, parts: Parts) -> str:
        key = self._shapes.key(parts)
        if key in self._values:
            if (known := self._values[key]) is None:  # it holds itself
                known = self._values[key] = self._rules.fresh()
            return known
        self._values[key] = None
        body = self._choice(self._narrow(parts))
        if name := self._values[key]:
            if not body:
                self._rules.ease("$ref (it leads to a recursive schema that no value fits)")
            self._rules.add(f"{name}: {body or self._value(())}")
        self._values[key] = name or body
        return name or body

    def _narrow(self, parts: Parts) -> list[ValueShape]:
        """The shapes, or any array and any object in place of too many."""
        shapes = self._shapes.of(parts)
        if not self._widths.is_at_fault(parts):
            return shapes
        if self._rules.strict:
            raise Unenforceable(TOO_WIDE)
        self._rules.ease(TOO_WIDE)
        kinds = [kind for kind in ("array", "object") if any(x.kind == kind for x in shapes)]
        return [x for x in shapes if x.kind not in kinds] + [ValueShape(kind, ()) for kind in kinds]

    def _choice(self, shapes: Sequence[ValueShape]) -> str:
        # Scalars share one terminal, which costs the parser one item however many there are.
        words = [word for shape in shapes for word in literals(shape, self._syntax)]
        choices = [
            self._rules.either(words, terminal=True),
            self._scalars.string([x for x in shapes if x.kind == "string"]),
        ]
        for shape in shapes:
            if shape.kind == "object":
                choices.append(self._objects.write(shape, self._syntax))
            elif shape.kind == "array":
                choices.append(self._array(shape))
            elif shape.kind == "number" and shape.values is None:
                choices.append(self._scalars.number(shape))
        return self._rules.either(choices)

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
        comma = self._rules.mark(self._syntax, self._syntax.comma)
        if any(shape.stated("uniqueItems")) and (most is None or most > 1):
            if distinct := self._distinct(shape):
                if least > len(distinct):
                    return ""
                inside = self._rules.members(distinct, comma, "", (least, most))
                return self._rules.enclosed(self._syntax, "[]", inside, empty=not least)
            self._rules.ease("uniqueItems")
        body = ""
        if items and (most is None or most > len(items)):
            span = f"{{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
            body = f"({comma} {items[-1]}){span.replace('{0,}', '*')}"
        for n in reversed(range(len(items))):
            body = self._rules.define(f"{comma if n else ''} {items[n]} {body}") + "?" * (n >= max(least, 1))
        return self._rules.enclosed(self._syntax, "[]", body, empty=not least)

    def _distinct(self, shape: ValueShape) -> list[Member]:
        """An array's possible items, if they are few enough to be a set of members."""
        shapes = self._shapes.of(shape.item(0))
        if shape.prefix or any(x.values is None for x in shapes):
            return []
        singles = {(x.kind, value): replace(x, values=[value]) for x in shapes for value in x.values or ()}
        found = [self._choice([x]) for x in singles.values()] if len(singles) <= 56 else []
        return [Member(expression, False) for expression in found if expression]

    def _tagged(self, parts: Parts, tags: ArgumentTags) -> str:
        """A value and its end. A string has no quotes, so where any string will do, any text will."""
        shapes, space = self._narrow(parts), self._syntax.space
        strings = [x for x in shapes if x.kind == "string"]
        ending = tags.end if isinstance(tags.end, str) else ""
        token, nested = "" if ending else f"<[{tags.end}]>", ""
        if any(x.values is None and self._scalars.limits(x) == Limits() for x in strings):
            text, rest = f"/{ANY}/", ""
            nested = self._nested(tags, ending) if tags.unsure else ""
        else:
            text = self._rules.either(
                [x for y in strings for x in self._scalars.texts(y, StringStyle(end=ending))], True
            )
            if text and tags.padded:  # a newline at an edge is read as markup wherever it can be
                text = rf'"\n" {text} "\n" | "\n"? ({text} & ~/\n{ANY}|{ANY}\n/) "\n"?'
            words = " | ".join(x for shape in shapes for x in literals(shape, self._syntax, PYTHON))
            text = self._rules.either([text, words and f"/{space}/ ({words}) /{space}/"], terminal=True)
            rest = self._choice(
                [x for x in shapes if x.kind in ("number", "array", "object") and not x.values]
            )
        if text:
            text = f"{text} {token}" if token else self._rules.define(f"{text} /{ending}/", options="[lazy]")
        return self._rules.either([text, nested, rest and f"/{space}/ {rest} /{space}(?:{ending})/ {token}"])

    def _nested(self, tags: ArgumentTags, ending: str) -> str:
        """A string that holds its own closing tag, and its end."""
        first = self._rules.define(f"/{tags.unsure}/", options="[lazy]")
        # The "<" that finishes one end may start the next.
        onward = f"/(?:{ANY}<)?{ending.removeprefix(escaped('<'))}/ & ~/(?:{tags.markup}){ANY}/"
        return f"{first} {self._rules.define(self._rules.define(onward, terminal=True), options='[lazy]')}*"
