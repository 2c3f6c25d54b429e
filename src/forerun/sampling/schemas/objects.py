"""Lark expressions for a schema's objects: which keys they allow, and how each member is spelled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from forerun.sampling.schemas.lark import ANY, escaped
from forerun.sampling.schemas.members import Member
from forerun.sampling.schemas.patterns import Pattern
from forerun.sampling.schemas.reading import Unenforceable
from forerun.sampling.schemas.rules import LarkRules
from forerun.sampling.schemas.scalars import ScalarRules
from forerun.sampling.schemas.shapes import Parts, Shapes, ValueShape
from forerun.sampling.schemas.strings import Limits, StringStyle
from forerun.sampling.schemas.syntax import ArgumentTags, Syntax

_MOST_KEY_CLASSES = 12  # that patternProperties may divide an object's keys into
_NOT_IN_BARE_KEY = r"\s" + escaped("\"'{}[]()<>,:=")
# Where keys are data, as in Gemma's objects, all but their first character can be nearly anything.
_SPACED_KEY = StringStyle(banned=escaped("\n\r\t{}<>,:"), unfit=rf"[{_NOT_IN_BARE_KEY}]{ANY}|{ANY}\s")


class ObjectRules:
    """`value` writes a member's value, and `tagged` one that stands between tags."""

    def __init__(
        self,
        rules: LarkRules,
        scalars: ScalarRules,
        shapes: Shapes,
        value: Callable[[Parts], str],
        tagged: Callable[[Parts, ArgumentTags], str],
    ) -> None:
        self._rules, self._scalars, self._shapes = rules, scalars, shapes
        self._value, self._tagged = value, tagged
        self.spent_patterns = False  # some object's patternProperties leave no key to write

    def write(self, shape: ValueShape, form: Syntax | ArgumentTags) -> str:
        if isinstance(form, ArgumentTags):
            quotings, unfit = [StringStyle(banned=escaped(form.banned))], form.banned
        elif form.bare_keys:
            quotings = [_SPACED_KEY if form.marker else StringStyle(banned=_NOT_IN_BARE_KEY)]
            unfit = f"{form.colon}<\n"
        else:
            quotings, unfit = self._scalars.quotings(), ""
        keys = [x for x in self._shapes.of(tuple(shape.stated("propertyNames"))) if x.kind == "string"]
        names = list(dict.fromkeys([*shape.names, *(name for x in keys for name in x.values or ())]))
        members = []
        for name in names:
            self._shapes.spend(1 + len(shape.key_patterns) + len(keys))
            if unfit and (not name or set(name) & set(unfit)):
                raise Unenforceable(f"this model's calls cannot spell the key {name!r:.80}")
            allowed = any(name in x.values if x.values else x.limits.allow(name) for x in keys)
            spelled = [x for quoting in quotings for x in quoting.constants([name])] if allowed else []
            key = spelled[0] if len(spelled) == 1 else self._rules.either(spelled, terminal=True)
            if member := self._member(key, shape.member(name), form):
                members.append(Member(member, name in shape.required))
            elif name in shape.required:
                return ""
        free = [self._scalars.limits(x) for x in keys if x.values is None]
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
            return self._rules.members(members, "", others, (least, most), empty=True)
        inside = self._rules.members(members, self._rules.mark(form, form.comma), others, (least, most))
        return self._rules.enclosed(form, form.brackets, inside, empty=not least and not shape.required)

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
            if fault := self._rules.tried(key(inside, outside), terminal=True):
                raise Unenforceable(fault)
            return fault is not None

        if not free:
            return
        for source, pattern in patterns.items():
            if not pattern.exact:
                self._rules.ease(f"pattern (a part of {source!r:.60})")
        classes: list[tuple[tuple[str, ...], tuple[str, ...]]] = [((), ())]
        try:
            if not patterns and any(x.patterns or x.most is not None for x in free) and not occurs((), ()):
                return
            for source in patterns:
                split = [x for a, b in classes for x in (((*a, source), b), (a, (*b, source)))]
                classes = [x for x in split if occurs(*x)]
                if len(classes) > _MOST_KEY_CLASSES or not self._rules.patterned:
                    raise Unenforceable("they divide the keys in too many ways")
        except Unenforceable as error:
            # Any key may then have the value of any pattern.
            self._rules.ease(f"patternProperties or propertyNames ({error})")
            free = [Limits(x.least) for x in free]
            spelled = self._rules.define(key((), ()), terminal=True)
            yield from filter(
                None, (self._member(spelled, shape.matched(x), form) for x in [(), *zip(patterns)])
            )
            return
        self._rules.risky |= bool(patterns)
        for inside, outside in classes:
            if self._shapes.of(parts := shape.matched(inside)):
                yield from filter(
                    None, [self._member(self._rules.define(key(inside, outside), True), parts, form)]
                )

    def _member(self, key: str, parts: Parts, form: Syntax | ArgumentTags) -> str:
        value = self._tagged(parts, form) if isinstance(form, ArgumentTags) else self._value(parts)
        if not key or not value:
            return ""
        if isinstance(form, ArgumentTags):
            return f"{form.before_key} {key} {form.after_key} {value}"
        if form.bare_keys and form.marker:  # the lexer would take a space for the key's, and not go back
            key = self._rules.define(f"{key} / {{0,8}}/", terminal=True)
        elif not form.bare_keys:
            key = self._scalars.marked(key)
        return f"{key} {self._rules.mark(form, form.colon)} {value}"
