"""All that runs llguidance, in a process of its own, which the system ends at a limit of time or memory.

The first process holds a model's tokens. A fork of it compiles a grammar, and forks of that follow requests.
"""

import ctypes
import gc
import os
import re
import resource
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from time import thread_time
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forerun.errors import GrammarError
from forerun.sampling.lexemes import to_lark
from forerun.sampling.lookahead import GrammarLookahead
from forerun.sampling.process import Spell, receive, send

_GBNF = re.compile(r"(?:[\s\ufeff]|#[^\r\n]*[\r\n])*[\w-]+\s*::=")
_AHEAD = 1024  # bytes
_SPELLINGS = 256  # that are remembered: each costs a trip to the caller, and an array repeats its keys
_STACK = 128 << 20  # bytes; llguidance recurses along chains of rules and references
_SET_CHILD_SUBREAPER = 36  # of prctl

_State = tuple[bytes, bool, bool, str]  # the fields of grammar.State


class Worker:
    """Its public methods are the calls that a `Process` may make."""

    _start: LLMatcher  # the compiled grammar, before any token

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._matchers: dict[int, LLMatcher] = defaultdict(lambda: self._start.deep_copy())
        self._lookaheads: dict[int, GrammarLookahead] = defaultdict(lambda: GrammarLookahead(self._start))
        self._spare = self._most = self._refill = 0.0

    def limit_memory(self, size: int) -> None:
        _limit(resource.RLIMIT_AS, size)

    def limit_time(self, most: float, refill: float) -> None:
        """Each later call earns `refill` seconds of CPU time, and what is left is saved, up to `most`."""
        self._spare, self._most, self._refill = most, most, refill

    def load(self, spellings: list[bytes], special: list[int]) -> None:
        self._trie = LLTokenizer(TokenizerWrapper(_Table(spellings, special, self._spell)))
        gc.freeze()  # a collection in a fork would copy every page

    def validate(self, lark: str) -> str:
        with self._timed():
            failed, messages = LLMatcher.validate_grammar_with_warnings(_read("grammar", lark))
        return messages[0].strip().splitlines()[0][:200] if failed else ""

    def compile(self, kind: str, text: str) -> _State:
        with self._timed():
            limits = LLParserLimits(verbose_errors=False)
            matcher = self._start = LLMatcher(self._trie, _read(kind, text), log_level=0, limits=limits)
            bits = b"" if matcher.is_error() else matcher.compute_bitmask()
            if matcher.is_error():
                raise GrammarError(f"the {kind} cannot be used: {_explain(matcher)}")
            return bits, matcher.is_accepting(), matcher.is_stopped(), ""

    def advance(self, key: int, token: int, tentative: bool) -> _State | None:
        with self._timed():
            matcher = self._matchers[key]
            if tentative and not matcher.validate_tokens([token]):
                return None
            matcher.consume_token(token)
            accepting, stopped = matcher.is_accepting(), matcher.is_stopped()
            bits = b"" if matcher.is_error() else matcher.compute_bitmask()
            return bits, accepting, stopped, _explain(matcher)

    def forced(self, key: int, news: list[int], guesses: list[int]) -> list[int] | None:
        with self._timed():
            lookahead = self._lookaheads[key]
            return lookahead.forced() if lookahead.go(news, guesses) else None

    def permitted(
        self, key: int, news: list[int], guesses: list[int], tokens: list[int | None]
    ) -> list[bool] | None:
        with self._timed():
            lookahead = self._lookaheads[key]
            size = self._trie.vocab_size - 1  # a draft model may be padded further
            return lookahead.allows(tokens, size) if lookahead.go(news, guesses) else None

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """The signal ends the process wherever it is. It counts CPU time, which a busy machine leaves be."""
        self._spare = min(max(self._spare, 0) + self._refill, self._most)
        started = thread_time()
        signal.setitimer(signal.ITIMER_PROF, self._spare)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self._spare -= thread_time() - started
        if self._spare < 0:  # the timer looks only at each tick of the system's clock
            signal.raise_signal(signal.SIGPROF)

    def _spell(self, text: str) -> list[int]:
        """The tokenizer stays with the caller, who is waiting for us."""
        send(self._link, ("spell", text))
        tokens: list[int] = receive(self._link)[0]
        return tokens

    def serve(self) -> None:
        send(self._link, ("result", None))
        while True:
            (method, arguments), attached = receive(self._link)
            if method == "fork":
                self._fork(socket.socket(fileno=attached[0]))
                continue
            try:
                reply: tuple[str, Any] = "result", getattr(self, method)(*arguments)
            except GrammarError as error:
                reply = "refusal", str(error)
            send(self._link, reply)

    def _fork(self, link: socket.socket) -> None:
        try:
            copy = os.fork() == 0
        except OSError:
            copy = False  # the caller sees the link close
        if copy:
            self._link, link = link, self._link
            self._link.setblocking(True)
            send(self._link, ("result", None))
        link.close()


class _Table:
    """What llguidance asks of a tokenizer. Its end token is one past ours: each request chooses its own."""

    def __init__(self, spellings: list[bytes], special: list[int], spell: Spell) -> None:
        self.tokens = [*spellings, b"<end of the grammar>"]
        self.eos_token_id, self.bos_token_id = len(spellings), None
        self.special_token_ids = [*special, len(spellings)]
        self._spell = lru_cache(_SPELLINGS)(spell)

    def __call__(self, text: bytes) -> list[int]:
        """Asked at each token for all the text that is forced. Only its first tokens are ever used."""
        return self._spell(text[:_AHEAD].decode(errors="ignore"))


def _read(kind: str, text: str) -> str:
    try:
        text.encode()
        if kind == "schema":
            return LLMatcher.grammar_from_json_schema(text)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(text)
        return LLMatcher.grammar_from_lark(to_lark(text) if _GBNF.match(text) else text)
    except RecursionError as error:
        raise GrammarError(f"the {kind} is nested too deeply; flatten it") from error
    except ValueError as error:
        raise GrammarError(f"the {kind} cannot be read: {error}") from error


def _explain(matcher: LLMatcher) -> str:
    """A matcher's error on one line, or nothing."""
    error = matcher.get_error().replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "it allows no token here, and no end; see that every rule can finish"
    lines = [line.strip() for line in error.splitlines() if line.strip(" ^|")]
    return " ".join(lines)[:300].replace("Unimplemented keys:", "these keywords are not supported:")


def _limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # the hard limit is lower already, or the system has no such limit
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def main() -> None:
    # A service manager may signal every process, while the server still has requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks leave no zombies
    if sys.platform == "linux":  # nor do their orphans, where the server is a container's first process
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK)
    link = socket.socket(fileno=0)
    link.setblocking(True)
    try:
        Worker(link).serve()
    finally:
        os._exit(0)
