"""Bounds on how much the parser must hold open at one place in a value.

llguidance finds out only when it gets there, and then fails the request. This lets it be known beforehand.
"""

from itertools import groupby

from forerun.sampling.schemas.shapes import Parts, Shapes, ValueShape

MAX_WIDTH = 2_000  # a mask takes time in its square
TOO_WIDE = f"over {MAX_WIDTH} properties and alternatives are open at one place"
_CLOSED, _OPEN = 4, 12  # what an object counts as. If it takes unlisted keys, no key rules it out.
_MAX_ORDERED = 5_000  # in %json, where an alternative counts as 2 and an optional property as 4
_LONGEST_RUN = 500  # optional properties in a row, in %json, whose cost grows with their square


class Widths:
    """In the rules of `values`, or in llguidance's `%json` if `ordered`."""

    def __init__(self, shapes: Shapes, ordered: bool = False) -> None:
        self._shapes, self._ordered = shapes, ordered
        self._known: dict[frozenset[int], int] = {}

    def fits(self, parts: Parts) -> bool:
        return self._of(parts) <= (_MAX_ORDERED if self._ordered else MAX_WIDTH)

    def _of(self, parts: Parts) -> int:
        """The most at any depth."""
        if (key := self._shapes.key(parts)) not in self._known:
            self._known[key] = 0
            containers = self._containers(parts)
            groups: dict[object, list[ValueShape]] = {None: []}
            for shape in containers:
                groups.setdefault(self._start(shape), []).append(shape)
            always = groups.pop(None)
            widths = [self._together(always + group) for group in groups.values() or [[]]]
            self._known[key] = max(2 * len(containers), *widths)
        return self._known[key]

    def is_at_fault(self, parts: Parts) -> bool:
        """Whether this value is too wide, and not merely something in it."""
        containers = self._containers(parts)
        return not self.fits(parts) and (len(containers) > 1 or self._own(containers[0]) > MAX_WIDTH)

    def _containers(self, parts: Parts) -> list[ValueShape]:
        return [shape for shape in self._shapes.of(parts) if shape.kind in ("array", "object")]

    def _start(self, shape: ValueShape) -> object:
        """What sets it apart after its first member, where that is fixed."""
        if not (
            self._ordered and shape.kind == "object" and shape.names and shape.names[0] in shape.required
        ):
            return None
        first = self._shapes.of(shape.member(shape.names[0]))
        return shape.names[0], *(value for x in first for value in x.values or ())

    def _own(self, shape: ValueShape) -> int:
        if shape.kind == "array":
            return 2
        if self._ordered:
            runs = groupby(shape.names, shape.required.__contains__)
            run = max((len(list(names)) for required, names in runs if not required), default=0)
            return _MAX_ORDERED + 1 if run > _LONGEST_RUN else 4 * run + 2
        return len(shape.names) + (
            _OPEN if self._shapes.of(shape.matched([])) or shape.key_patterns else _CLOSED
        )

    def _together(self, shapes: list[ValueShape]) -> int:
        places: dict[object, dict[frozenset[int], Parts]] = {}
        for shape in shapes:
            inner: dict[object, Parts] = {}
            if shape.kind == "array":
                inner |= {n: shape.item(n) for n in range(shape.prefix + 1)}
            else:
                self._shapes.spend(len(shape.names) * len(shape.key_patterns))
                inner |= {name: shape.member(name) for name in shape.names}
                inner |= {source: shape.matched([source]) for source in shape.key_patterns}
                inner[None] = shape.matched([])
            self._shapes.spend(len(inner) * len(shape.nodes))
            for place, child in inner.items():
                places.setdefault(place, {})[self._shapes.key(child)] = child
        # A scalar counts as nothing here, since it was counted with its key.
        return max([sum(map(self._own, shapes)), *(sum(map(self._of, x.values())) for x in places.values())])
