"""The Lark rules of one schema while they are being written: their names, their size and what is left out."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from forerun.sampling.schemas.lark import literal
from forerun.sampling.schemas.members import Member, member_rules
from forerun.sampling.schemas.reading import TOO_LARGE, Unenforceable
from forerun.sampling.schemas.syntax import Syntax

Check = Callable[[str], str]  # why a Lark grammar cannot be compiled or allows no text; or nothing

UNSUPPORTED = "this is not supported"
_MOST_TEXT = 1_500_000  # characters of rules
_MOST_CHECKS = 400  # each is a trip to the compiler's process
_NOTHING_FITS = ("NoExtension", "allows no token", "Unsatisfiable")


class LarkRules:
    """Each name that it defines starts with `rule`. An empty expression means that no value fits."""

    def __init__(self, rule: str, check: Check, strict: bool) -> None:
        self._rule, self._check, self.strict = rule, check, strict
        self.patterned = True  # whether patterns are enforced
        self.eased: dict[str, None] = {}  # what was left out
        self._checks = 0
        self.clear()

    def clear(self) -> None:
        self.lines: list[str] = []
        self.risky = False  # they hold a pattern, which the compiler may refuse
        self._size = self._count = 0
        self._names: dict[object, str] = {}  # by what they define

    def ease(self, what: str) -> None:
        if self.strict:
            raise Unenforceable(f"{UNSUPPORTED}: {what}")
        self.eased[what] = None

    def add(self, line: str) -> None:
        self.lines.append(line)
        self._size += len(line)
        if self._size > _MOST_TEXT:
            raise Unenforceable(f"{TOO_LARGE}: its grammar has over {_MOST_TEXT} characters")

    def fresh(self) -> str:
        self._count += 1
        return f"{self._rule}_{self._count}"

    def define(self, body: str, terminal: bool = False, options: str = "") -> str:
        if (key := (body, terminal, options)) not in self._names:
            self._names[key] = name = self.fresh().upper() if terminal else self.fresh()
            self.add(f"{name}{options}: {body}")
        return self._names[key]

    def either(self, choices: Sequence[str], terminal: bool = False) -> str:
        kept = list(dict.fromkeys(filter(None, choices)))
        if len(kept) == 1 and (kept[0].isidentifier() or not terminal):
            return kept[0]
        return self.define(" | ".join(kept), terminal) if kept else ""

    def tried(self, body: str, terminal: bool) -> str | None:
        """Why the compiler refuses it; None if it matches nothing."""
        self._checks += 1
        if self._checks > _MOST_CHECKS:
            return f"there are over {_MOST_CHECKS} to check"
        fault = _fault(self._check, f"start: IT\nIT: {body}" if terminal else f"start: {body}")
        return None if any(words in fault for words in _NOTHING_FITS) else fault

    def mark(self, syntax: Syntax, mark: str, before: bool = True, after: bool = True) -> str:
        return self.define(syntax.terminal(mark, before, after), terminal=True)

    def enclosed(self, syntax: Syntax, brackets: Sequence[str], inside: str, empty: bool) -> str:
        """An empty one has no second space, in which a model could only go on to close it."""
        opening, closing = brackets
        ways = [f"{inside} {self.mark(syntax, closing, after=False)}"] * bool(inside) + [
            literal(closing)
        ] * empty
        return self.define(f"{self.mark(syntax, opening, before=False)} ({' | '.join(ways)})")

    def members(
        self,
        members: list[Member],
        separator: str,
        others: str,
        span: tuple[int, int | None],
        empty: bool = False,
    ) -> str:
        if (key := (*members, separator, others, span, empty)) not in self._names:
            name, (least, most) = self.fresh(), span
            rules = member_rules(
                name, members, separator, others, least=least, most=most, strict=self.strict, empty=empty
            )
            self._names[key] = rules and name
            self.add(rules)
        return self._names[key]


@lru_cache(maxsize=1024)
def _fault(check: Check, rules: str) -> str:
    return check(rules)
