"""From a request's schema, regex or grammar to a parser: a helper tries it, and this process compiles it.

Compiling can run away and cannot be interrupted, so a helper process tries it first, with no model's tokens.
The helper also bounds from the grammar's text what one byte or one row of the parser can cost, since
llguidance's limits notice that only afterwards. The caller's thread then compiles it in process.
"""

import threading
import weakref
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from forerun.errors import ForerunError, GrammarError, UnavailableError
from forerun.sampling.lexicon import Lexicon
from forerun.sampling.params import SamplingParams
from forerun.sampling.parser import STACK, State, new_parser, on_deep_stack, state_of, token_trie
from forerun.sampling.process import HelperPool, Verdict
from forerun.sampling.schemas.reading import ANY_OBJECT
from forerun.sampling.schemas.response import response_source

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR = 256_000  # characters
MAX_LARK = 2_000_000  # in an `OwnLark`
_KEPT = 64  # compiled grammars; a batch, or an agent's turns, bring the same one again and again
_HELPERS = HelperPool()


class OwnLark(str):
    """A grammar that forerun wrote from schemas, which have been held to limits of their own."""

    __slots__ = ()


class Compiled:
    """A parser at the start of a grammar. All its copies share one lexer, which learns as they go.

    So a second request is quicker than the first; but once the lexer meets a limit, it fails for them all.
    """

    def __init__(self, parser: "LLMatcher", vocabulary: int, shared: bool) -> None:
        self.parser, self.start = parser, state_of(parser)
        self.vocabulary = vocabulary
        self.shared = shared  # between requests, or with guesses
        self.spoilt = False

    def check(self) -> bool:
        """Finds out whether it is spoilt. The lexer's error comes before that of a wrong token."""
        probe = self.parser.deep_copy()
        probe.consume_token(0)
        self.spoilt = probe.get_error().startswith("lexer error")
        return self.spoilt


class Grammar:
    """What all requests with one source share. It stays compiled only while it is among the latest."""

    start: State

    def __init__(self, kind: str, text: str) -> None:
        self.kind, self.text = kind, text
        self.lock = threading.Lock()  # held while it is tried and compiled; never by the engine's thread
        self.source = ""  # as llguidance takes it, once a helper has found it safe
        self.compiled: Compiled | None = None
        self.refusal = ""  # for those who waited at the lock

    @property
    def usable(self) -> Compiled | None:
        compiled = self.compiled
        return None if compiled is None or compiled.spoilt else compiled


def lark_fault(lark: str) -> str:
    """Why an `OwnLark` cannot be compiled for any model, in one line; or nothing. Past a limit, it raises."""
    verdict = _judge("grammar", str.__str__(lark), True)
    return verdict.cause or verdict.fault


class Grammars:
    """Compiles for one model, on any thread."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._trie: LLTokenizer | None = None
        self._building = threading.Lock()  # the trie, once
        self._lock = threading.Lock()  # guards the two fields below
        self._known: weakref.WeakValueDictionary[tuple[str, str], Grammar] = weakref.WeakValueDictionary()
        self._kept: dict[Grammar, None] = {}  # the least recently used first
        self._closed = False
        self._rest = weakref.finalize(self, _HELPERS.rest)

    def compile(self, params: SamplingParams) -> Grammar | None:
        if (source := _source(params)) is None:
            return None
        kind, text = source
        if len(text) > (most := MAX_LARK if isinstance(text, OwnLark) else MAX_GRAMMAR):
            raise GrammarError(
                f"the {kind} has {len(text)} characters, and the limit is {most}; send a smaller one"
            )
        with self._lock:
            grammar = self._known.setdefault(source, Grammar(kind, text))
        self.compiled(grammar)
        return grammar

    def compiled(self, grammar: Grammar) -> Compiled:
        """It may wait for a helper, so it is not for the engine's thread."""
        with grammar.lock:
            if grammar.refusal:
                raise GrammarError(grammar.refusal)
            try:
                grammar.source = grammar.source or _proven(grammar.kind, grammar.text)
                return self.renew(grammar, shared=True)
            except GrammarError as error:
                grammar.refusal = str(error)
                with self._lock:
                    self._known.pop((grammar.kind, grammar.text), None)  # a later request tries afresh
                raise

    def renew(self, grammar: Grammar, shared: bool) -> Compiled:
        """A copy that is not spoilt, of a grammar that has been found safe."""
        if not shared:
            return self._build(grammar, shared)
        compiled = grammar.usable or self._build(grammar, shared)
        with self._lock:
            grammar.compiled, grammar.start = compiled, compiled.start
            self._kept.pop(grammar, None)
            self._kept[grammar] = None
            if len(self._kept) > _KEPT:
                del self._kept[oldest := next(iter(self._kept))]
                oldest.compiled = None
        return compiled

    def close(self) -> None:
        """Frees what it has compiled, for good, and ends the helpers that are idle."""
        with self._lock:
            self._closed, self._kept, self._trie = True, {}, None
        self._rest()

    def _build(self, grammar: Grammar, shared: bool) -> Compiled:
        lexicon = self._lexicon
        with self._building:
            if self._closed:
                raise ForerunError("the model has been closed; load it again")
            trie = self._trie = self._trie or token_trie(lexicon.spellings, lexicon.special, lexicon.spell)
        try:  # with more stack than was enough for the helper
            parser = on_deep_stack(partial(new_parser, trie, grammar.source), STACK * 3 // 2)
        except RuntimeError as error:
            raise UnavailableError(
                f"could not start a thread for the grammar ({error}); try again"
            ) from error
        compiled = Compiled(parser.result(), lexicon.size, shared)
        if compiled.start.error:
            raise GrammarError(f"the {grammar.kind} cannot be used: {compiled.start.error}")
        return compiled


@lru_cache(_KEPT)
def _judge(kind: str, text: str, own: bool) -> Verdict:
    return _HELPERS.judge(kind, text, own)


def _proven(kind: str, text: str) -> str:
    verdict = _judge(kind, str.__str__(text), isinstance(text, OwnLark))
    if verdict.fault:
        raise GrammarError(verdict.fault)
    return verdict.source


def _source(params: SamplingParams) -> tuple[str, str] | None:
    if params.json_mode or params.json_schema is not None:
        schema = ANY_OBJECT if params.schema is None else params.schema
        kind, text = response_source(schema, params.strict_schema, lark_fault)
        return kind, OwnLark(text) if kind == "grammar" else text
    if params.regex is not None:
        return "regex", params.regex
    return None if params.grammar is None else ("grammar", params.grammar)
