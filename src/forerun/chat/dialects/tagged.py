"""What the dialects that put each call between <tool_call> tags have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Waiting
from forerun.chat.dialects.dialect import Demands
from forerun.chat.transcript import Transcript
from forerun.sampling.grammar import lark_json
from forerun.sampling.schemas.lark import ANY, escaped, literal, without
from forerun.sampling.schemas.reading import Schema

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Tagged(ABC):
    tags = (OPEN, CLOSE)

    @abstractmethod
    def read_call(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[bool]:
        """Reads what lies between the tags, and says whether it was a whole call."""

    @abstractmethod
    def call(self, name: str, arguments: str) -> str:
        """Lark for what lies between the tags, given the rule for the arguments."""

    @abstractmethod
    def arguments(self, rule: str, schema: Schema) -> str: ...

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[None]:
        while (yield from cursor.until((OPEN,), out.text)):
            cursor.record()
            yield from cursor.take(OPEN)
            finished = yield from self.read_call(cursor, out, tools)
            if finished and not (yield from cursor.take_spaced(CLOSE)):
                # A stop string may have taken the closing tag, and a model may forget it.
                at_end = yield from cursor.take_start_of(CLOSE)
                finished = not out.cut if at_end else (yield from cursor.sees(OPEN))
            out.end_call(cursor.recorded(), finished)

    def grammar(self, demands: Demands) -> str:
        asked = demands.conversation
        if not demands.schemas:
            return f"start: TEXT\nTEXT: {without(OPEN)}"
        opener, closer = (
            f"<[{demands.controls[tag]}]>" if tag in demands.controls else literal(tag) for tag in self.tags
        )
        more = f'("\\n" {opener} call)*' if asked.many_calls else ""
        if asked.must_call:
            rules = [f"start: {opener} calls"]
        elif demands.answer is not None:
            rules = [f"start: {opener} calls | answer", f"answer: {lark_json(demands.answer)}"]
        else:
            # The reader sees text alone, so a tag that is spelled out opens a call as its control token does.
            token = f" | TEXT? {opener} calls" if OPEN in demands.controls else ""
            rules = [
                f"start: TEXT? | lead calls{token}",
                f"lead[lazy]: /{ANY}{escaped(OPEN)}/",
                f"TEXT: /{ANY}/",
            ]
        bodies = [self.call(name, f"tool{n}") for n, name in enumerate(demands.schemas)]
        rules += [f"calls: call {more}", f"call: ({' | '.join(bodies)}) {closer}"]
        rules += [self.arguments(f"tool{n}", schema) for n, schema in enumerate(demands.schemas.values())]
        return "\n".join(rules)
