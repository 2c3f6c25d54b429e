"""From a request's schema, regex or grammar to a matcher. llguidance is imported at the first."""

import json
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError, GrammarError
from forerun.sampling.lexemes import to_lark
from forerun.sampling.lexicon import Lexicon
from forerun.sampling.params import SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR = 256_000  # characters
_BLANKS = r" |\n{1,2}[ \t]{0,32}"  # between two parts of JSON: enough to indent, and too few to run away in
_GBNF = re.compile(r"(?:[\s\ufeff]|#[^\r\n]*[\r\n])*[\w-]+\s*::=")
_AHEAD = 1024  # bytes
_STACK = 512 << 20  # bytes of address space, which hold the deepest grammar within MAX_GRAMMAR
_STARTING = threading.Lock()  # the size of new threads' stacks is the whole process's
_KEPT = 16  # compiled grammars; a batch, or an agent's turns, bring the same one again and again


def lark_json(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule that matches the schema."""
    return f"%json {_schema_text(schema)}"


class Grammars:
    """Compiles for one model, on any thread."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None
        self._compiled: dict[tuple[str, str], LLMatcher] = {}  # oldest first

    def compile(self, params: SamplingParams) -> "LLMatcher | None":
        """A matcher at its start. It is shared, so move only copies of it."""
        if (source := _source(params)) is None:
            return None
        kind, text = source
        if len(text) > MAX_GRAMMAR:
            raise GrammarError(
                f"the {kind} has {len(text)} characters, and the limit is {MAX_GRAMMAR}; send a smaller one"
            )
        if (matcher := self._compiled.get(source)) is None:
            matcher = self._on_a_deep_stack(kind, text)
            with self._lock:
                self._compiled[source] = matcher
                if len(self._compiled) > _KEPT:
                    del self._compiled[next(iter(self._compiled))]
        return matcher

    def _on_a_deep_stack(self, kind: str, text: str) -> "LLMatcher":
        """llguidance recurses along chains of rules and references, and a usual stack's end is a crash."""
        compiled: Future[LLMatcher] = Future()

        def run() -> None:
            try:
                compiled.set_result(self._matcher(kind, text))
            except BaseException as error:
                compiled.set_exception(error)

        with _STARTING:
            usual = threading.stack_size(_STACK)
            try:
                threading.Thread(target=run, name="forerun-grammar", daemon=True).start()
            except RuntimeError as error:
                raise ForerunError(f"could not start a thread for the {kind} ({error}); try again") from error
            finally:
                threading.stack_size(usual)
        return compiled.result()

    def _matcher(self, kind: str, text: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        try:
            text.encode()
            if kind == "schema":
                grammar = LLMatcher.grammar_from_json_schema(text)
            elif kind == "regex":
                grammar = LLMatcher.grammar_from_regex(text)
            else:
                grammar = LLMatcher.grammar_from_lark(to_lark(text) if _GBNF.match(text) else text)
        except RecursionError as error:
            raise GrammarError(f"the {kind} is nested too deeply; flatten it") from error
        except ValueError as error:
            raise GrammarError(f"the {kind} cannot be read: {error}") from error
        # The default limits count work, not time, so a grammar that passes once always does.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"the {kind} cannot be used: {explain(matcher)}")
        return matcher

    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._trie is None:
                self._trie = LLTokenizer(TokenizerWrapper(_Table(self._lexicon)))
            return self._trie


class _Table:
    """What llguidance asks of a tokenizer. Its end token is one past ours: each request chooses its own."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.tokens = [*lexicon.spellings, b"<end of the grammar>"]
        self.eos_token_id, self.bos_token_id = lexicon.size, None
        self.special_token_ids = [*sorted(lexicon.special), lexicon.size]
        self._lexicon = lexicon

    def __call__(self, text: bytes) -> list[int]:
        """Asked at each token for all the text that is forced. Only its first tokens are ever used."""
        return self._lexicon.spell(text[:_AHEAD].decode(errors="ignore"))


def explain(matcher: "LLMatcher") -> str:
    """A matcher's error, on one line."""
    error = matcher.get_error().replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "it allows no token here, and no end; see that every rule can finish"
    lines = [line.strip() for line in error.splitlines() if line.strip(" ^|")]
    return " ".join(lines)[:300].replace("Unimplemented keys:", "these keywords are not supported:")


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
