"""A helper process, which tries grammars one after another, and ends at a limit of time or memory.

It holds no model's tokens: what can run away in compiling does so over a vocabulary of single bytes too.
"""

import marshal
import os
import re
import signal
import sys
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from time import process_time

from llguidance import LLMatcher

from forerun.errors import GrammarError
from forerun.sampling.complexity import Complexity
from forerun.sampling.lexemes import to_lark
from forerun.sampling.parser import MAX_ROW, STACK, explain, new_parser, on_deep_stack, token_trie
from forerun.sampling.process import PAST_LIMIT, Verdict

_GBNF = re.compile(r"(?:[\s\ufeff]|#[^\r\n]*[\r\n])*[\w-]+\s*::=")
_NUMBERED = re.compile(r"<\[[\d,^*-]+\]>")
_MOST_WORK = 8_000_000  # of `Complexity`: about 0.3 s and 80 MB
_DEPTH = 200_000  # of calls, along a chain of terminals
_TICK = 0.02  # seconds between two looks at the clock
_BYTES = [bytes([byte]) for byte in range(256)]


def judge(kind: str, text: str, own: bool) -> Verdict:
    """The rules of our own grammars come from schemas, which have been held to limits already."""
    try:
        source = _read(kind, text)
    except GrammarError as error:
        return Verdict(fault=str(error))
    complexity = _measure(source, count_choices=not own)
    if complexity.work > _MOST_WORK:
        fault = "a pattern in it has too many optional parts in a row, or nests too deeply; simplify it"
    elif complexity.choices > MAX_ROW:
        fault = (
            f"its rules have {complexity.choices} alternatives and optional parts, "
            f"and the limit is {MAX_ROW}; move lists of words into terminals"
        )
    elif not (fault := _try(source, complexity.specials)):
        return Verdict(source)
    cause = explain(fault.strip().splitlines()[0])[:200]
    return Verdict(fault=f"the {kind} cannot be used: {explain(fault)}", cause=cause)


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


def _measure(source: str, count_choices: bool) -> Complexity:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(_DEPTH)
    try:
        return Complexity(source, count_choices)
    finally:
        sys.setrecursionlimit(usual)


def _try(source: str, specials: set[str]) -> str:
    """Compiles it and computes its first mask. Whatever special tokens it names are made up for it."""
    names = [b"<special>", *(x.encode() for x in specials if not _NUMBERED.fullmatch(x))]
    trie = token_trie([*_BYTES, *names], range(256, 256 + len(names)), lambda text: [*text.encode()])
    parser = new_parser(trie, _NUMBERED.sub(lambda x: "<[256]>" if x[0] in specials else x[0], source))
    parser.compute_bitmask()
    return parser.get_error()


def _limit(name: str, value: int) -> None:
    if sys.platform != "win32":
        import resource

        kind = getattr(resource, name)
        with suppress(ValueError, OSError):  # the system has a lower one
            resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _holds_over(memory: int) -> bool:
    """Only Linux enforces a limit by itself."""
    if sys.platform == "linux":
        return False
    import psutil

    return psutil.Process().memory_info().rss > memory


def main() -> None:
    # A service manager may signal every process, while the server still has requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _limit("RLIMIT_CORE", 0)

    def send(message: str | tuple[str, ...]) -> None:
        sys.stdout.buffer.write(marshal.dumps(message))
        sys.stdout.buffer.flush()

    send("ready")
    while True:
        try:
            kind, text, own, seconds, memory = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        _limit("RLIMIT_AS", memory)
        deadline = process_time() + seconds  # CPU time, which a busy machine leaves be
        verdict = on_deep_stack(partial(judge, kind, text, own), STACK)
        while not wait([verdict], _TICK).done and process_time() < deadline:
            if _holds_over(memory):
                os._exit(PAST_LIMIT)
        if process_time() >= deadline or verdict.exception():
            os._exit(PAST_LIMIT)
        send(tuple(verdict.result()))
