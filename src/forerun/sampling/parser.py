"""llguidance's parser, built alike by the helper that tries a grammar and by the process that uses it."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_ROW = 10_000  # items in one row of the parser; an optional property takes four
STACK = 128 << 20  # bytes; compiling recurses along chains of rules and references
_AHEAD = 1024  # bytes
_SPELLINGS = 256  # that are remembered, since an array repeats its keys
_sizing = threading.Lock()

T = TypeVar("T")


class State(NamedTuple):
    """A place in a grammar."""

    bits: bytes  # one for each token, set if it may come next
    accepting: bool  # the text may end
    stopped: bool  # and must
    error: str  # why there are no bits


class _Table:
    """What llguidance asks of a tokenizer. Its end token is one past ours: each request chooses its own."""

    def __init__(self, spellings: list[bytes], special: Collection[int], spell: Callable[[str], list[int]]):
        self.tokens = [*spellings, b"<end of the grammar>"]
        self.eos_token_id, self.bos_token_id = len(spellings), None
        self.special_token_ids = [*sorted(special), len(spellings)]
        self._spell = lru_cache(_SPELLINGS)(spell)

    def __call__(self, text: bytes) -> list[int]:
        """Asked at each token for all the text that is forced. Only its first tokens are ever used."""
        return self._spell(text[:_AHEAD].decode(errors="ignore"))


def token_trie(
    spellings: list[bytes], special: Collection[int], spell: Callable[[str], list[int]]
) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Table(spellings, special, spell)))


def new_parser(trie: "LLTokenizer", source: str) -> "LLMatcher":
    """Call it through `on_deep_stack`."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=MAX_ROW, verbose_errors=False)
    return LLMatcher(trie, source, log_level=0, limits=limits)


def state_of(parser: "LLMatcher") -> State:
    accepting, stopped = parser.is_accepting(), parser.is_stopped()
    bits = parser.compute_bitmask()
    if parser.is_error():
        return State(b"", accepting, stopped, explain(parser.get_error()))
    return State(bits, accepting, stopped, "")


def explain(error: str) -> str:
    """One of llguidance's errors, on one line."""
    if error.startswith("NoExtension"):
        return "it allows no token here, and no end; see that every rule can finish"
    lines = [line.strip() for line in error.replace("<non-verbose/>", "").splitlines() if line.strip(" ^|")]
    return " ".join(lines)[:300].replace("Unimplemented keys:", "these keywords are not supported:")


def on_deep_stack(work: Callable[[], T], size: int) -> "Future[T]":
    """Starts it on a thread with a stack of this size. Raises RuntimeError if the system gives none."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    with _sizing:
        before = threading.stack_size(size)
        try:
            threading.Thread(target=run, name="forerun-compiler", daemon=True).start()
        finally:
            threading.stack_size(before)
    return future
