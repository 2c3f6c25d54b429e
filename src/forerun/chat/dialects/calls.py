"""Reads a section of calls in any form."""

from collections.abc import Mapping

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Waiting
from forerun.chat.dialects.arguments import opening, read_arguments, read_json
from forerun.chat.dialects.dialect import CallForm, CallShape
from forerun.chat.dialects.markers import BLANKS, CharacterRun, Marker, exact
from forerun.chat.transcript import Transcript

_NAME = Marker((CharacterRun(r"[\w.:/@+-]", 1, 256),))


class CallReader:
    def __init__(self, form: CallForm, tools: Mapping[str, Tool], cursor: Cursor, out: Transcript) -> None:
        self._form, self._tools, self._cursor, self._out = form, tools, cursor, out

    def section(self) -> Waiting[bool]:
        """Reads from a trigger on, and says whether that ended with a call. What is no call becomes text."""
        form, cursor = self._form, self._cursor
        cursor.record()
        wrapped = bool(form.open) and (yield from cursor.skip(form.open))
        finished = more = yield from cursor.skip(form.lead)
        if not more and form.lone and (finished := (yield from self._call(wrapped))):
            yield from cursor.skip((BLANKS + form.close).rstrip())
        sure = wrapped
        while more:
            finished = more = yield from self._call(sure)
            sure = True
            if finished:
                finished, more = yield from self._after_call(wrapped)
            if more:
                self._out.end_call(cursor.recorded(), True)
                cursor.record()
        return self._out.end_call(cursor.recorded(), finished)

    def _call(self, sure: bool) -> Waiting[bool]:
        """`sure` says that a call is due. Only then is an object with nothing but a tool's name one."""
        for shape in self._form.shapes:
            if (yield from self._cursor.skip(shape.head)):
                if (
                    sure
                    and self._form.enveloped
                    and not shape.name_last
                    and (yield from self._nullary(shape))
                ):
                    return True
                if not (yield from (self._name_last if shape.name_last else self._name_first)(shape)):
                    return False
                if (yield from self._cursor.skip(shape.tail.rstrip())):
                    return True
                yield from self._cursor.skip_start_of(shape.tail)
                return False
        return False

    def _nullary(self, shape: CallShape) -> Waiting[bool]:
        quote = exact(shape.quote)
        if not (yield from self._cursor.sees(quote + _NAME + quote + shape.tail.rstrip())):
            return False
        yield from self._cursor.skip(quote)
        if (tool := (yield from self._tool(quote + shape.tail.rstrip()))) is None:
            return False
        self._out.start_call(tool.name)
        self._out.arguments("{")
        return True

    def _name_first(self, shape: CallShape) -> Waiting[bool]:
        syntax = self._form.arguments
        if not (yield from self._cursor.skip(exact(shape.quote))):
            return False
        if (tool := (yield from self._tool(exact(shape.quote) + shape.neck + opening(syntax)))) is None:
            return False
        self._out.start_call(tool.name)
        self._out.arguments("{")
        return (yield from read_arguments(self._cursor, self._out.arguments, syntax, tool, shape.tail))

    def _name_last(self, shape: CallShape) -> Waiting[bool]:
        cursor, pieces = self._cursor, ["{"]
        if not (
            (yield from cursor.skip(opening(self._form.arguments)))
            and (yield from read_json(cursor, pieces.append))
            and (yield from cursor.skip(shape.neck + exact(shape.quote)))
            and (tool := (yield from self._tool(exact(shape.quote))))
        ):
            return False
        self._out.start_call(tool.name)
        self._out.arguments("".join(pieces))
        return True

    def _tool(self, after: Marker) -> Waiting[Tool | None]:
        found = yield from self._cursor.word_before(_NAME, after)
        return self._tools.get(found[0]) if found else None

    def _after_call(self, wrapped: bool) -> Waiting[tuple[bool, bool]]:
        """Whether the call stands, and whether another follows in its section."""
        form, cursor = self._form, self._cursor
        ending = (form.foot + BLANKS + form.close).rstrip()
        if (yield from cursor.skip(ending)):
            return True, False
        if form.separator is not None and (yield from cursor.sees(form.separator + form.heads)):
            return True, (yield from cursor.skip(form.separator))
        if not wrapped and (yield from cursor.skip(form.foot.rstrip())):
            return True, False
        # A stop string may have taken the closing tag, and a model may forget it.
        if (yield from cursor.skip_start_of(ending)):
            return not self._out.cut, False
        if form.separator and (yield from cursor.skip(form.separator)):
            return True, True
        return (yield from cursor.skip(form.foot + BLANKS)) and (yield from cursor.sees(form.anywhere)), False
