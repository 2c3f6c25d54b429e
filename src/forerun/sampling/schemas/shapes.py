"""A schema as a list of shapes: alternatives of one type each, with references and `allOf` folded in."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import combinations
from typing import Any

from forerun.sampling.schemas.keywords import KINDS, UNBOUNDED, cleaned, constant_schema
from forerun.sampling.schemas.numbers import BOUND_TESTS
from forerun.sampling.schemas.patterns import Pattern, read_pattern
from forerun.sampling.schemas.reading import TOO_LARGE, Schema, Unenforceable, kind_of
from forerun.sampling.schemas.references import References
from forerun.sampling.schemas.strings import FORMATS, Limits

Parts = tuple[Any, ...]  # schemas that one value must all fit
_Nodes = tuple[Schema, ...]  # the same, cleaned, and with no choice left among them

_MOST_PRODUCT = 1_024  # alternatives that several lists of them may multiply to
_MOST_STEPS = 400_000  # references can make a small schema endless work
_APPLIED = {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class ValueShape:
    kind: str  # an integer is a number
    nodes: _Nodes
    values: list[Any] | None = None  # all that it may be, if they are listed

    def stated(self, word: str) -> list[Any]:
        return [node[word] for node in self.nodes if word in node]

    def span(self, noun: str) -> tuple[int, int | None]:
        """The least and the most "Length", "Items" or "Properties"."""
        most = min(self.stated(f"max{noun}"), default=UNBOUNDED)
        return max(self.stated(f"min{noun}"), default=0), most if most < UNBOUNDED else None

    @cached_property
    def limits(self) -> Limits:
        sources = self.stated("pattern") + [FORMATS[x] for x in self.stated("format") if x in FORMATS]
        return Limits(*self.span("Length"), tuple(map(read_pattern, dict.fromkeys(sources))))

    @property
    def whole(self) -> bool:
        return any("number" not in types for types in self.stated("type"))

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.stated("required") for name in names)

    @cached_property
    def names(self) -> list[str]:
        return list({**{name: None for x in self.stated("properties") for name in x}, **self.required})

    @cached_property
    def key_patterns(self) -> dict[str, Pattern]:
        return {source: read_pattern(source) for x in self.stated("patternProperties") for source in x}

    def member(self, name: str) -> Parts:
        return self.matched({x for x, pattern in self.key_patterns.items() if pattern.matches(name)}, name)

    def matched(self, sources: Iterable[str], name: str | None = None) -> Parts:
        """What a member must fit, if its key matches just these patterns."""
        parts = []
        for node in self.nodes:
            patterned = node.get("patternProperties", {})
            own = [patterned[x] if self.key_patterns[x].exact else True for x in sources if x in patterned]
            if name in node.get("properties", {}):
                own.append(node["properties"][name])
            parts += own or [node.get("additionalProperties", True)]
        return tuple(parts)

    @property
    def prefix(self) -> int:
        return max(map(len, self.stated("prefixItems")), default=0)

    def item(self, index: int) -> Parts:
        return tuple(
            prefix[index] if index < len(prefix := node.get("prefixItems", ())) else node.get("items", True)
            for node in self.nodes
        )


class Shapes:
    """Reads the schemas within one root. `ease` hears of each keyword that is left out: "word (why)"."""

    def __init__(self, root: Schema, ease: Callable[[str], None], exclusive: bool = False) -> None:
        self._references = References(root)
        self._ease = ease
        self._exclusive = exclusive  # whether to find out if a oneOf's alternatives overlap
        self._expanded: dict[int, tuple[Any, list[_Nodes]]] = {}  # the schema is held, so its id is its own
        self._open: set[int] = set()  # of those, the ones that are not finished
        self._constants: dict[int, Schema] = {}
        self._known: dict[frozenset[int], list[ValueShape]] = {}
        self._unproven: list[list[Any]] = []
        self._steps = 0

    def key(self, parts: Parts) -> frozenset[int]:
        """The same for parts that differ only in the references that lead to them."""
        return frozenset(id(self._expand(part)) for part in parts if part is not True)

    def of(self, parts: Parts) -> list[ValueShape]:
        """The shapes that fit them all."""
        self.spend(1 + len(parts))
        if (key := self.key(parts)) not in self._known:
            choices = self._product([self._expand(part) for part in parts])
            self._known[key] = [shape for nodes in choices for shape in self._shapes(nodes)]
        return self._known[key]

    def allows(self, parts: Parts, value: Any) -> bool:
        """Whether it fits them all, as far as types, constants, bounds and required properties go."""
        if all(part is True for part in parts):
            return True
        return any(self._holds(shape, value) for shape in self.of(parts) if shape.kind == kind_of(value))

    def prove_exclusive(self) -> None:
        """A oneOf is read as an anyOf, which is the same only if no value fits two alternatives."""
        while self._unproven:
            choices = [self.of(parts) for parts in self._unproven.pop()]
            if not all(self._disjoint(*pair, depth=3) for pair in combinations(choices, 2)):
                self._ease("oneOf (its alternatives may overlap)")

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise Unenforceable(f"{TOO_LARGE}: reading it takes over {_MOST_STEPS} steps")

    def _holds(self, shape: ValueShape, value: Any) -> bool:
        if not isinstance(value, list | dict):
            return _allows(shape, value) if shape.values is None else value in shape.values
        least, most = shape.span("Items" if isinstance(value, list) else "Properties")
        if len(value) < least or (most is not None and len(value) > most):
            return False
        if isinstance(value, list):
            return all(self.allows(shape.item(n), item) for n, item in enumerate(value))
        whole = shape.required.keys() <= value.keys()
        return whole and all(self.allows(shape.member(key), item) for key, item in value.items())

    def _expand(self, schema: Any) -> list[_Nodes]:
        if id(schema) in self._open:
            self._ease("$ref (it leads back to itself)")
        if id(schema) in self._expanded:
            return self._expanded[id(schema)][1]
        if not isinstance(schema, Mapping | bool):
            self._ease("a schema that is not an object")
        self._expanded[id(schema)] = schema, [] if schema is False else [()]  # a loop of references ends here
        self._open.add(id(schema))
        node = cleaned(schema, self._ease) if isinstance(schema, Mapping) else {}
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            self.spend(
                len(pattern) + 50 * pattern.lower().count(r"\p")
            )  # Unicode's classes are slow to compile
        own = {word: value for word, value in node.items() if word not in _APPLIED}
        factors: list[list[_Nodes]] = [[(own,)]] if own else []
        if "$ref" in node:
            if (target := self._references.target(schema)) is None:
                self._ease(f"$ref ({node['$ref']!r:.80} is not in the schema, and forerun does not fetch)")
            else:
                factors.append(self._expand(target))
        factors += map(self._expand, node.get("allOf", ()))
        factors += (
            [x for one in node[w] for x in self._expand(one)] for w in ("anyOf", "oneOf") if w in node
        )
        if self._exclusive and "oneOf" in node:
            beside = {word: value for word, value in own.items() if word in ("type", "required")}
            self._unproven.append([(beside, choice) for choice in node["oneOf"]])
        self._open.remove(id(schema))
        if factors:
            self._expanded[id(schema)] = schema, self._product(factors)
        return self._expanded[id(schema)][1]

    def _product(self, factors: Sequence[list[_Nodes]]) -> list[_Nodes]:
        if len(factors) == 1:
            self.spend(len(factors[0]))
            return factors[0]
        found: list[_Nodes] = [()]
        for factor in factors:
            if min(len(found), len(factor)) > 1 and len(found) * len(factor) > _MOST_PRODUCT:
                self._ease(f"anyOf or oneOf (its alternatives multiply to over {_MOST_PRODUCT})")
                continue
            self.spend(len(factor) * sum(1 + len(nodes) // 8 for nodes in found))
            joined = (tuple({id(x): x for x in left + right}.values()) for left in found for right in factor)
            found = [nodes for nodes in joined if _kinds(nodes)]
        return found

    def _shapes(self, nodes: _Nodes) -> list[ValueShape]:
        self.spend(1 + len(nodes))
        kinds = _kinds(nodes)
        if not (lists := [node["enum"] for node in nodes if "enum" in node]):
            return [ValueShape(kind, nodes) for kind in kinds]
        self.spend(sum(map(len, lists)) // 8)
        others = [set(map(_identity, values)) for values in lists[1:]]
        values = [x for x in lists[0] if all(_identity(x) in other for other in others)]
        found = []
        for kind in kinds:
            own, shape = [x for x in values if kind_of(x) == kind], ValueShape(kind, nodes)
            if kind in ("array", "object"):
                found += [ValueShape(kind, (*nodes, self._constant(x))) for x in own]
            elif own := [x for x in own if _allows(shape, x)]:
                found.append(ValueShape(kind, nodes, own))
        return found

    def _constant(self, value: Any) -> Schema:
        return self._constants.setdefault(id(value), constant_schema(value))

    def _disjoint(self, left: list[ValueShape], right: list[ValueShape], depth: int) -> bool:
        self.spend(1 + len(left) * len(right))
        return all(a.kind != b.kind or self._apart(a, b, depth) for a in left for b in right)

    def _apart(self, a: ValueShape, b: ValueShape, depth: int) -> bool:
        if a.values is not None and b.values is not None:
            return set(a.values).isdisjoint(b.values)
        if listed := a.values or b.values:
            return not any(_allows(b if a.values else a, value) for value in listed)
        return (a.kind == "object" and depth > 0) and any(
            self._disjoint(self.of(a.member(name)), self.of(b.member(name)), depth - 1)
            for name in a.required | b.required
        )


def _kinds(nodes: _Nodes) -> list[str]:
    stated = [node["type"] for node in nodes if "type" in node]
    return [x for x in KINDS if all(x in types or (x == "number" and "integer" in types) for types in stated)]


def _identity(value: Any) -> Any:
    """Equal for values that are equal in JSON, where true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return kind_of(value), tuple(map(_identity, value)) if isinstance(value, list) else value


def _allows(shape: ValueShape, value: Any) -> bool:
    if shape.kind == "string":
        return shape.limits.allow(value)
    return shape.kind != "number" or (
        (isinstance(value, int) or (math.isfinite(value) and (value.is_integer() or not shape.whole)))
        and all(test(value, bound) for word, test in BOUND_TESTS.items() for bound in shape.stated(word))
        and all(Fraction(str(value)) % Fraction(str(step)) == 0 for step in shape.stated("multipleOf"))
    )
