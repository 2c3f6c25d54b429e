"""The grammar that holds a model to its dialect. It allows any valid answer, however it is spaced.

A model may write:

- arguments in any order, and up to 8 spaces, or 4 line breaks and an indent, in one place;
- text before, between and after calls;
- a call without its outer tag: anywhere if what is left starts with a tag, and otherwise first or straight
  after another call. GLM's always need the tag;
- a last call without its closing tag;
- after the opening tag, a name alone for a tool that needs no arguments, and `"arguments"` before `"name"`
  unless the schemas have over about 200 properties.

Gemma 4 writes keys without quotes, so there a key cannot hold a colon.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from forerun.chat.dialects.dialect import (
    CallEntry,
    Dialect,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from forerun.chat.dialects.markers import BLANK_RULE, BLANKS, NOTHING, SPACING, Marker, either, exact
from forerun.sampling.grammar import lark_fault
from forerun.sampling.schemas.lark import ANY, escaped, literal
from forerun.sampling.schemas.reading import Schema
from forerun.sampling.schemas.response import response_rules
from forerun.sampling.schemas.syntax import JSON, PYTHON, ArgumentTags
from forerun.sampling.schemas.values import tagged_rules, value_rules

_JSON, _PYTHON = (replace(syntax, space=f"(?:{SPACING % 64})?") for syntax in (JSON, PYTHON))
_KEYWORDS = replace(_PYTHON, brackets=("", ")"), colon="=", bare_keys=True)


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a grammar must enforce."""

    names: Sequence[str]  # of all the tools
    calls: Mapping[str, str]  # for each that may be called, the rule of its arguments
    nullary: Collection[str] = ()  # those of them that need no argument
    answer: bool = False  # the rule `answer` says what else may be written; otherwise any text may
    must_call: bool = False
    many_calls: bool = True
    name_last: bool = True  # a call's name may follow its arguments, where the dialect has that shape


@dataclass(frozen=True)
class GrammarWriter:
    dialect: Dialect
    tokens: tuple[tuple[str, int], ...]  # the control tokens that its markers hold

    def arguments(self, rule: str, schema: Schema, strict: bool) -> str:
        """Lark that defines `rule` as one call's arguments. Its other names start with `rule`."""
        match own := self.dialect.calls.arguments:
            case JsonArguments():
                return value_rules(rule, schema, _JSON, check=lark_fault, strict=strict)
            case PythonArguments():
                return value_rules(rule, schema, _PYTHON, check=lark_fault, strict=strict, outer=_KEYWORDS)
            case GemmaArguments(quote):
                token = dict(self.tokens).get(quote)
                syntax = replace(
                    _JSON, marker=quote, marker_token=token, bare_keys=True, null=("null", "None")
                )
                return value_rules(rule, schema, syntax, check=lark_fault, strict=strict)
            case TaggedArguments():
                syntax = _PYTHON if own.python_values else _JSON
                return tagged_rules(rule, schema, self._tags(own), syntax, check=lark_fault, strict=strict)

    def answer(self, schema: Schema, strict: bool) -> str:
        """Lark that defines `answer` as JSON that fits the schema."""
        return response_rules("answer", schema, strict, lark_fault)

    def whole(self, demands: Demands) -> str:
        """Lark for an answer without its reasoning, less the rules that `demands` refers to."""
        opener = self._lark(self.dialect.text_open)
        opener = f"({opener})? " if opener else ""
        if not demands.calls:
            rules = [f"start: {opener}answer"] if demands.answer else self._no_calls(demands.names, opener)
        elif demands.must_call or demands.answer:
            sections = f"BLANK? section{' (BLANK? section)*' * demands.many_calls} BLANK?"
            answer = "" if demands.must_call else f" | {opener}answer"
            rules = [f"start: {sections}{answer}", f"section: {' | '.join(self._sections(demands))}"]
        else:
            rules = [f"start: {opener}part", *self._free(demands)]
        return "\n".join([*rules, *(self._calls(demands) if demands.calls else ()), BLANK_RULE])

    def _no_calls(self, names: Sequence[str], opener: str) -> list[str]:
        starts = []
        for entry in self.dialect.calls.entries:
            regex = _leading_to(entry)
            if entry.shape and not entry.sure:
                quote = exact(entry.shape.quote)
                regex += _loose(quote + either(*map(exact, names)) + quote + entry.shape.neck.rstrip())
            starts.append(regex)
        breaks = self._lark(self.dialect.breaks) if self._has_tokens(self.dialect.breaks) else ""
        return [
            f"start: {opener}TEXT?" + (f" ({breaks} TEXT?)*" if breaks else ""),
            f"TEXT: /{ANY}/ & ~/(?:{'|'.join(starts)}){ANY}/",
        ]

    def _sections(self, demands: Demands) -> list[str]:
        form = self.dialect.calls
        bare = [
            x for x in form.entries if x.bare and (form.usually_bare or not form.open or not demands.answer)
        ]
        ways = [f"{self._lark(form.open.strip())} inside close"] if form.open else []
        for entry in bare:
            assert entry.shape is not None
            ways.append(f"{self._lark(entry.trigger)} named{form.shapes.index(entry.shape)} {_more(entry)}")
        return ways

    def _free(self, demands: Demands) -> list[str]:
        """Any text, in which a trigger starts a call. A lazy lexeme ends the text at the first of them."""
        form, after = self.dialect.calls, "part" if demands.many_calls else "BLANK?"
        rules = [f"TEXT: /{ANY}/"]
        ways: dict[bool, list[str]] = {False: [], True: []}  # by whether they may come anywhere
        for n, entry in enumerate(form.entries):
            shape = entry.shape and form.shapes.index(entry.shape)
            if entry.sure:
                rest = f"named{shape} {_more(entry)} {after}"
                if entry.shape is None:  # a model that stops after its call may forget the closing tag
                    rest = f"inside (close {after} | BLANK?)"
                elif not entry.anywhere:  # its trigger is a word, and with a blank after it only prose
                    rest = rf"({rest} | /\s/ text)"
                rules.append(f"trigger{n}[lazy]: /{_leading_to(entry)}/")
                ways[entry.anywhere].append(f"trigger{n} {rest}")
                # The reader sees text alone, so a tag that is spelled out opens a call as its token does.
                if self._has_tokens(entry.trigger):
                    ways[entry.anywhere].append(f"TEXT? {self._lark(entry.trigger)} {rest}")
                continue
            # A lexeme for each tool is too many for the lexer, but for the few bytes that follow the trigger.
            assert entry.shape is not None
            quote, calls = exact(entry.shape.quote), []
            for m, (name, rule) in enumerate(demands.calls.items()):
                named = (NOTHING if quote else BLANKS) + exact(name) + quote + entry.shape.neck.rstrip()
                rules.append(f"name{n}_{m}[lazy]: /{_loose(named)}/")
                calls.append(f"name{n}_{m} {self._arguments(rule)}")
                if not quote and self._has_tokens(neck := entry.shape.neck.strip()):
                    calls.append(
                        f"/{_loose(BLANKS + exact(name))}/ {self._lark(neck)} {self._arguments(rule)}"
                    )
            way = f"({' | '.join(calls)}) tail{shape} {_more(entry)} {after}"
            if entry.trigger or quote:
                rules.append(f"trigger{n}[lazy]: /{_leading_to(entry)}{quote.regex}/")
                way = f"trigger{n} ({way} | text)"
            ways[entry.anywhere].append(way)
        text = ["TEXT?", *ways[True]]
        if self._has_tokens(breaks := self.dialect.breaks):
            text.append(f"TEXT? {self._lark(breaks)} text")
        part = ["text", *ways[False]]
        return [*rules, f"part: {' | '.join(part)}", f"text: {' | '.join(text)}"]

    def _calls(self, demands: Demands) -> list[str]:
        """`inside` lies between `open` and `close`; `named0` is a call of the first shape after its head."""
        form, rules, heads = self.dialect.calls, [], []
        for n, shape in enumerate(form.shapes):
            if shape.name_last and not demands.name_last:
                continue
            calls = []
            for name, rule in demands.calls.items():
                parts = literal(shape.quote + name + shape.quote), f"neck{n}", self._arguments(rule)
                calls.append(" ".join(reversed(parts) if shape.name_last else parts))
            rules += [
                f"named{n}: ({' | '.join(calls)}) tail{n}",
                _rule(f"neck{n}", self._lark(shape.neck)),
                _rule(f"tail{n}", self._lark(self._rest_of(shape.tail))),
            ]
            heads.append(f"{self._lark(shape.head)} named{n}")
            if form.enveloped and not shape.name_last and demands.nullary:
                names = " | ".join(literal(shape.quote + name + shape.quote) for name in demands.nullary)
                heads.append(f"{self._lark(shape.head)} ({names}) tail{n}")
        many = form.separator is not None and demands.many_calls
        more = f"({self._lark(form.separator)} call)* " if form.separator is not None and many else ""
        close = self._lark((BLANKS + form.close).rstrip()) if form.close else ""
        return [
            *rules,
            f"call: {' | '.join(heads)}",
            f"inside: BLANK? {self._lark(form.lead)} call rest{' | call' * form.lone}",
            _rule("rest", more + self._lark(form.foot.rstrip())),
            _rule("close", close),
        ]

    def _arguments(self, rule: str) -> str:
        if isinstance(self.dialect.calls.arguments, TaggedArguments):
            return f'BLANK? "<" {rule}' if self._looks_ahead else rule
        return f"BLANK? {rule}"

    @property
    def _looks_ahead(self) -> bool:
        """Whether a tagged value runs on to the next tag's "<", so that a string may hold its closing tag."""
        form = self.dialect.calls
        if not isinstance(own := form.arguments, TaggedArguments):
            return False
        following = (own.before_key, form.shapes[0].tail)
        plain = not any(map(self._has_tokens, (own.after_value, *following)))
        return plain and all(marker.lstrip().usual.startswith("<") for marker in following)

    def _rest_of(self, marker: Marker) -> Marker:
        """Of a marker that follows a value."""
        if not self._looks_ahead:
            return marker.rstrip() if marker else Marker()
        first, *rest = marker.strip().parts
        return exact(str(first)[1:]) + Marker(tuple(rest))

    def _tags(self, own: TaggedArguments) -> ArgumentTags:
        end: str | int = dict(self.tokens).get(own.after_value.usual, own.after_value.regex)
        before_key = self._rest_of(BLANKS + own.before_key)
        banned = "<>\n" + '"' * own.after_key.usual.startswith('"')
        tags = ArgumentTags(self._lark(before_key), self._lark(own.after_key), end, banned, own.padded)
        if not self._looks_ahead:
            return tags
        tags = replace(tags, end=f"{end}{BLANKS.regex}{escaped('<')}")
        if not own.after_value.usual.startswith("</"):
            return tags
        following = before_key, self._rest_of(self.dialect.calls.shapes[0].tail)
        markup = "|".join(escaped(next(marker.texts())) for marker in following)
        # Elsewhere a stray tag is more likely a slip in the markup, which the grammar should mend.
        opened = escaped(f"<{own.after_value.usual[2:-1]}")
        unsure = [rf"{opened}[\s>]{ANY}{tags.end}", *[rf"{own.after_value.regex}[ \t]*<"] * own.padded]
        return replace(tags, unsure=f"{ANY}(?:{'|'.join(unsure)})", markup=markup)

    def _lark(self, marker: Marker) -> str:
        return marker.lark(dict(self.tokens))

    def _has_tokens(self, marker: Marker) -> bool:
        return bool(marker.controls(dict(self.tokens)))


def _more(entry: CallEntry) -> str:
    """What follows the first call."""
    return "close?" if entry.lone else "rest close?" if entry.bare else "rest close"


def _leading_to(entry: CallEntry) -> str:
    """A regular expression for text that ends with the trigger."""
    return ANY + _loose(entry.trigger) if entry.anywhere else _loose(BLANKS + entry.trigger)


def _loose(marker: Marker) -> str:
    """Where any text is allowed, blanks need no bound, and each count would cost the lexer a state."""
    return marker.regex.replace(BLANKS.regex, r"[ \t\r\n]*")


def _rule(name: str, body: str) -> str:
    return f"{name}: {body.strip() or literal('')}"
