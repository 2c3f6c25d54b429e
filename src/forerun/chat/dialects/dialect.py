"""A dialect: how one model writes reasoning and calls, as data. The reader and the grammar follow from it.

An answer is reasoning, and then text with sections of calls in it:

    section = open lead call (separator call)* foot close
    call    = head NAME neck ARGUMENTS tail

Granite's `<|tool_call|>[{"name": "f", "arguments": {...}}]` has an `open`, a `lead` and a `foot`.
Qwen's `<tool_call>{"name": "f", "arguments": {...}}</tool_call>` has an `open` and a `close`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from forerun.chat.dialects.markers import BLANKS, NEVER, NOTHING, TAG, Marker, either


@dataclass(frozen=True)
class JsonArguments:
    """`{"city": "Oslo"}`"""


@dataclass(frozen=True)
class PythonArguments:
    """`city="Oslo")`. The opening bracket is the neck, since only it tells a call from a word."""


@dataclass(frozen=True)
class GemmaArguments:
    """`{city:<|"|>Oslo<|"|>}`: keys are bare, and a string lies between two quotes and has no escapes."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """`<parameter=city>Oslo</parameter>`: a string is bare, so only the schema tells 7 from "7"."""

    before_key: Marker
    after_key: Marker
    after_value: Marker
    padded: bool = False  # a line break on either side of a value is not part of it
    string_flag: str = ""  # which `after_key` holds if the value is a string
    python_values: bool = False  # the template writes lists and objects as Python does


Arguments = JsonArguments | PythonArguments | GemmaArguments | TaggedArguments


@dataclass(frozen=True)
class CallShape:
    """The markup of one call."""

    head: Marker
    neck: Marker
    tail: Marker
    quote: str = ""  # on either side of the name
    name_last: bool = False  # head ARGUMENTS neck NAME tail
    telling: bool = False  # the head is no tag, and yet nothing but a call starts with it


@dataclass(frozen=True)
class CallEntry:
    """A way into a section."""

    trigger: Marker
    shape: CallShape | None  # whose head the trigger ends with; None if it is just the section's `open`
    anywhere: bool  # otherwise only at the start of the answer, and straight after a call
    sure: bool  # a call must follow; otherwise it is one only if a tool's name and the neck do
    bare: bool = False  # it lacks the `open`, and so may lack the `close`
    lone: bool = False  # it lacks the `lead` too, so it is one call and has no `foot`


@dataclass(frozen=True, kw_only=True)
class CallForm:
    shapes: tuple[CallShape, ...]  # the first is the template's
    arguments: Arguments
    open: Marker = NOTHING
    lead: Marker = NOTHING
    separator: Marker | None = None  # None gives each call a section of its own
    foot: Marker = NOTHING
    close: Marker = NOTHING
    usually_bare: bool = False  # the template has no `open`, or the prompt ends with the first

    @property
    def enveloped(self) -> bool:
        """Whether a call is a JSON object with a name and arguments. It may leave out empty arguments."""
        return any(shape.name_last for shape in self.shapes)

    @property
    def lone(self) -> bool:
        """Whether one call may stand without its list."""
        return "[" in self.lead.usual and self.enveloped

    @cached_property
    def entries(self) -> tuple[CallEntry, ...]:
        return tuple(self._entries())

    @cached_property
    def anywhere(self) -> Marker:
        """What starts a section wherever it stands."""
        return either(*(entry.trigger for entry in self.entries if entry.anywhere))

    @cached_property
    def first(self) -> Marker:
        """What starts one where no text comes before it."""
        return either(*(entry.trigger for entry in self.entries))

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The usual spellings of `anywhere`."""
        return tuple(entry.trigger.usual.strip() for entry in self.entries if entry.anywhere)

    @cached_property
    def heads(self) -> Marker:
        return either(*(shape.head for shape in self.shapes))

    def markers(self) -> Iterator[Marker]:
        yield from (self.open, self.lead, self.separator or NOTHING, self.foot, self.close)
        for shape in self.shapes:
            yield from (shape.head, shape.neck, shape.tail)
        if isinstance(own := self.arguments, TaggedArguments):
            yield from (own.before_key, own.after_key, own.after_value)
        elif isinstance(own, GemmaArguments):
            yield Marker((own.quote,))

    def _entries(self) -> Iterator[CallEntry]:
        tagged = TAG.match(self.open.strip().usual) is not None
        if tagged:
            yield CallEntry(self.open.strip(), None, anywhere=True, sure=True)
        for shape in (shape for shape in self.shapes if not shape.name_last):
            # Where a name has no sure end, it could be taken for the start of a longer one.
            ended = shape.quote or shape.neck or shape.telling
            if self.open and not tagged and ended:
                trigger = (self.open + BLANKS + self.lead + shape.head).lstrip()
                yield CallEntry(trigger, shape, anywhere=True, sure=False)
            trigger = (self.lead + shape.head).lstrip()
            marked = trigger.usual.startswith(("{", "[")) or TAG.search(shape.neck.usual)
            if trigger.usual.startswith("<"):
                # Half a tag, such as `<function=`, may be prose, where calls have a tag of their own.
                sure = not (tagged and ended) or TAG.match(trigger.usual) is not None
                yield CallEntry(trigger, shape, anywhere=True, sure=sure, bare=True)
            elif ended and (marked or self.usually_bare or not self.open):
                yield CallEntry(trigger, shape, anywhere=False, sure=shape.telling, bare=True)
            elif tagged and trigger and isinstance(self.arguments, GemmaArguments):
                yield CallEntry(trigger, shape, anywhere=False, sure=True, bare=True)
            if self.lone:
                yield CallEntry(shape.head.lstrip(), shape, anywhere=False, sure=False, bare=True, lone=True)


@dataclass(frozen=True)
class ReasoningTags:
    """With the blanks that a prompt puts around the reasoning."""

    open: str
    close: str
    ends_prompts: bool = False  # `close` starts a new message, as the end of any prompt does
    answer: tuple[str, str] | None = None  # tags that the model puts around the text that follows


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    calls: CallForm
    reasoning: ReasoningTags | None = None
    text_open: Marker = NEVER  # may start an answer's text, and is not part of it
    breaks: Marker = NEVER  # may stand anywhere in the text, and is not part of it

    def controls(self, controls: Mapping[str, int], calls: bool) -> tuple[str, ...]:
        """Those of a tokenizer's that are in the markup of text, and with `calls` in that of calls."""
        return tuple(
            either(self.text_open, self.breaks, *(self.calls.markers() if calls else ())).controls(controls)
        )
