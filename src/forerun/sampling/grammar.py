"""From a request's schema, regex or grammar to a process that holds it compiled."""

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from forerun.errors import ForerunError, GrammarError
from forerun.sampling.lexicon import Lexicon
from forerun.sampling.params import SamplingParams
from forerun.sampling.process import Process, unavailable

MAX_GRAMMAR = 256_000  # characters
MEMORY = 1 << 30  # bytes of address space for each process
_COMPILING = 5.0  # seconds of CPU time
_BLANKS = r" |\n{1,2}[ \t]{0,32}"  # between two parts of JSON: enough to indent, and too few to run away in
_KEPT = 16  # compiled grammars; a batch, or an agent's turns, bring the same one again and again


class State(NamedTuple):
    """A place in a grammar."""

    bits: bytes  # one for each token, set if it may come next
    accepting: bool  # the text may end
    stopped: bool  # and must
    error: str  # why there are no bits


class Grammar:
    """What all requests with one source share. It holds a process only while it is among the latest."""

    start: State

    def __init__(self, kind: str, text: str) -> None:
        self.kind, self.text = kind, text
        self.lock = threading.Lock()  # held while it compiles
        self.process: Process | None = None
        self.refusal = ""  # for those who waited at the lock


def lark_json(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule that matches the schema."""
    return f"%json {_schema_text(schema)}"


def lark_fault(lark: str) -> str:
    """Why it cannot be compiled for any model, in one line; or nothing. Past a limit, it raises."""
    fault: str = _compiling("grammar", _WITHOUT_TOKENS.fork(), "validate", lark)
    return fault


class Grammars:
    """Compiles for one model, on any thread."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._origin = _Origin(lexicon)
        self._lock = threading.Lock()  # guards the two fields below
        self._known: WeakValueDictionary[tuple[str, str], Grammar] = WeakValueDictionary()
        self._kept: list[Grammar] = []  # the least recently used first

    def compile(self, params: SamplingParams) -> Grammar | None:
        if (source := _source(params)) is None:
            return None
        kind, text = source
        if len(text) > MAX_GRAMMAR:
            raise GrammarError(
                f"the {kind} has {len(text)} characters, and the limit is {MAX_GRAMMAR}; send a smaller one"
            )
        with self._lock:
            grammar = self._known.setdefault(source, Grammar(kind, str.__str__(text)))
        self.process(grammar)
        return grammar

    def process(self, grammar: Grammar) -> Process:
        """One that holds it at its start. It is shared, so move only forks of it."""
        with grammar.lock:
            if grammar.refusal:
                raise GrammarError(grammar.refusal)
            process = grammar.process = grammar.process or self._compiled(grammar)
            with self._lock:
                self._kept = [*(x for x in self._kept if x is not grammar), grammar]
                if len(self._kept) > _KEPT:
                    self._kept.pop(0).process = None
        return process

    def close(self) -> None:
        """Ends every process, for good."""
        self._origin.close()
        self._kept = []

    def _compiled(self, grammar: Grammar) -> Process:
        process = self._origin.fork()
        try:
            grammar.start = State(*_compiling(grammar.kind, process, "compile", grammar.kind, grammar.text))
        except GrammarError as error:
            grammar.refusal = str(error)
            with self._lock:
                self._known.pop((grammar.kind, grammar.text), None)  # a later request tries afresh
            raise
        return process


class _Origin:
    """The process that others are forked from. It starts at the first need, and again if it is lost."""

    def __init__(self, lexicon: Lexicon | None) -> None:
        self._lexicon = lexicon
        self._lock = threading.Lock()
        self._process: Process | None = None
        self._owner = 0
        self._closed = False

    def fork(self) -> Process:
        with self._lock:
            if self._closed:
                raise ForerunError("the model has been closed; load it again")
            if self._process and self._owner == os.getpid():
                with suppress(OSError):
                    return self._process.fork()
            try:
                self._process, self._owner = self._start(), os.getpid()
                return self._process.fork()
            except OSError as error:
                raise unavailable(error) from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.close()
            self._process = None

    def _start(self) -> Process:
        lexicon = self._lexicon
        process = Process.start(lexicon.spell if lexicon else lambda text: [])
        if lexicon:
            process.call("load", lexicon.spellings, sorted(lexicon.special))
        process.call("limit_memory", MEMORY)
        return process


_WITHOUT_TOKENS = _Origin(None)


def _compiling(kind: str, process: Process, method: str, *arguments: str) -> Any:
    try:
        process.call("limit_time", _COMPILING, 0)
        return process.call(method, *arguments)
    except BaseException as error:
        process.close()  # the error's traceback would keep it open
        if not isinstance(error, OSError):
            raise
    raise GrammarError(
        f"the {kind} cannot be compiled: it crashed, or took over {_COMPILING:g} s of CPU time "
        f"or {MEMORY >> 20} MiB; simplify it"
    )


def _source(params: SamplingParams) -> tuple[str, str] | None:
    if params.json_mode or params.json_schema is not None:
        return "schema", _schema_text(
            {"type": "object"} if params.json_schema is None else params.json_schema
        )
    if params.regex is not None:
        return "regex", params.regex
    return None if params.grammar is None else ("grammar", params.grammar)


def _schema_text(schema: Mapping[str, Any]) -> str:
    own = schema.get("x-guidance", {})
    if not isinstance(own, Mapping):
        raise GrammarError(f"the schema's x-guidance must be an object, not {own!r:.80}")
    style = own if own.get("whitespace_flexible") is False else {"whitespace_pattern": _BLANKS, **own}
    try:
        # Without this, a model that has begun to write \u00e9 is forced into a control character.
        whole = {**schema, "x-guidance": {"json_allow_general_unicode_escapes": True, **style}}
        return json.dumps(whole, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError as error:
        raise GrammarError("the schema is nested too deeply; flatten it") from error
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from error
