"""Follows a request's sequences through its grammar, on the engine's thread, under limits of CPU time."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, TypeVar

from forerun.errors import ForerunError, UnavailableError
from forerun.sampling.grammar import Compiled, Grammar, Grammars
from forerun.sampling.lookahead import GrammarLookahead
from forerun.sampling.parser import State, state_of

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Seconds of CPU time: the most that can be saved up, and what each call earns. The engine waits for these.
_MASKS = 0.4, 0.02
_HINTS = 0.2, 0.005
_SUSPECT = 0.001  # seconds in a guess, after which the lexer may be out of fuel: it would not say so
_STRIDE = 16  # tokens that are replayed on one mask's fuel

T = TypeVar("T")


class Allowance:
    """CPU time for one kind of call. A call cannot be cut short, so the one that overdraws is the last."""

    def __init__(self, most: float, refill: float) -> None:
        self._spare, self._most, self._refill = most, most, refill
        self.spent = False

    def charge(self, started: float) -> float:
        seconds = thread_time() - started
        self._spare = min(self._spare + self._refill, self._most) - seconds
        self.spent |= self._spare < 0
        return seconds


class Session:
    """What a request's choices share: a compiled grammar while any of them runs, and their limits."""

    def __init__(self, grammars: Grammars, grammar: Grammar) -> None:
        self.start = grammar.start
        self.masks, self.hints = Allowance(*_MASKS), Allowance(*_HINTS)
        self._grammars, self._grammar = grammars, grammar
        self._users: set[int] = set()
        self._compiled: Compiled | None = None
        self._alone = False  # it has spoilt a shared lexer, so it makes no guesses and gets one of its own
        self._failure: ForerunError | None = None
        self._reviving: threading.Thread | None = None

    def join(self, user: object) -> bool:
        """False, for now, if the grammar was dropped while the request queued, and is compiling again."""
        self._users.add(id(user))
        if self._reviving and self._reviving.is_alive():
            return False
        self._compiled = self._compiled or self._grammar.usable
        if self._compiled or self._failure:
            return True
        self._reviving = threading.Thread(target=self._revive, name="forerun-grammar", daemon=True)
        try:
            self._reviving.start()
        except RuntimeError as error:
            self._failure = UnavailableError(f"could not start a thread for the grammar ({error}); try again")
        return False

    def leave(self, user: object) -> None:
        self._users.discard(id(user))
        if not self._users:
            self._compiled = None

    def compiled(self) -> Compiled:
        """Another, if the last was spoilt for a reason that may not be this request's."""
        if self._failure:
            raise type(self._failure)(str(self._failure))
        compiled = self._compiled
        assert compiled
        if compiled.shared and (compiled.spoilt or self._alone):
            compiled = self._compiled = self._grammars.renew(self._grammar, shared=not self._alone)
        return compiled

    def spoilt_it(self, compiled: Compiled) -> bool:
        """Whether the lexer has met a limit, after a call of this request's that failed or was slow."""
        if compiled.check():
            self._alone = self.hints.spent = True
        return compiled.spoilt

    def _revive(self) -> None:
        try:
            compiled = self._grammars.compiled(self._grammar)
            self._compiled = compiled if self._users else None
        except ForerunError as error:
            self._failure = type(error)(str(error))


class Matcher:
    """One sequence's place in the grammar. It moves only between `join` and `leave`."""

    _parser: "LLMatcher"

    def __init__(self, session: Session) -> None:
        self.state = session.start
        self._session = session
        self._compiled: Compiled | None = None  # of which the parser is a copy
        self._tokens: list[int] = []
        self._lookahead: GrammarLookahead | None = None
        self._heard = 0  # tokens that the lookahead has been told of
        self._verdicts: dict[tuple[int, ...], dict[int | None, bool]] = {}  # from here, by the guesses before

    def advance(self, token: int, tentative: bool) -> bool:
        """False if a tentative token does not fit."""
        allowance = self._session.masks
        state = None if allowance.spent else self._step(token, tentative)
        if allowance.spent:
            limits = f"{_MASKS[0]} s of CPU time at once, or {_MASKS[1]} s a token"
            state = State(b"", False, False, f"it took over {limits}; simplify it")
            self._session.hints.spent = True
        if state is None:
            return False
        self.state = state
        self._tokens.append(token)
        self._verdicts.clear()
        return True

    def forced(self, guesses: list[int]) -> list[int]:
        return self._hint(guesses, GrammarLookahead.forced) or []

    def permitted(self, guesses: list[int], tokens: list[int | None]) -> list[bool] | None:
        """A token of None stands for the end. Drafters offer much the same tokens, so each is asked once."""
        known = self._verdicts.setdefault(tuple(guesses), {})
        if unknown := [token for token in tokens if token not in known]:
            if (found := self._hint(guesses, lambda lookahead: lookahead.allows(unknown))) is None:
                return None
            known.update(zip(unknown, found, strict=True))
        return [known[token] for token in tokens]

    def _step(self, token: int, tentative: bool) -> State | None:
        session = self._session
        while True:
            compiled = self._catch_up()
            parser, started = self._parser, thread_time()
            state = None
            if not tentative or parser.validate_tokens([token]):
                parser.consume_token(token)
                state = state_of(parser)
            session.masks.charge(started)
            if (state and not state.error) or not session.spoilt_it(compiled):
                return state
            if session.masks.spent or not compiled.shared:
                return state

    def _catch_up(self) -> Compiled:
        """Replays its tokens, if the session has gone over to a new copy of the grammar."""
        compiled, allowance = self._session.compiled(), self._session.masks
        if compiled is not self._compiled:
            self._compiled, self._parser, self._lookahead = compiled, compiled.parser.deep_copy(), None
            for start in range(0, len(self._tokens), _STRIDE):
                if not allowance.spent:
                    started = thread_time()
                    self._parser.consume_tokens(self._tokens[start : start + _STRIDE])
                    self._parser.compute_bitmask()
                    allowance.charge(started)
        return compiled

    def _hint(self, guesses: list[int], ask: Callable[[GrammarLookahead], T]) -> T | None:
        """None if the grammar does not lead there, or once a guess has proved too costly."""
        session = self._session
        if session.hints.spent or self.state.error:
            return None
        try:
            compiled = self._catch_up()
        except ForerunError:
            return None  # the next token meets it
        started, began = thread_time(), perf_counter()
        if self._lookahead is None:
            self._lookahead = GrammarLookahead(self._parser, compiled.vocabulary)
            self._heard = len(self._tokens)
        lookahead, news, self._heard = self._lookahead, self._tokens[self._heard :], len(self._tokens)
        answer = ask(lookahead) if lookahead.go(news, guesses) else None
        slow = session.hints.charge(started) > _SUSPECT
        slow |= sys.platform == "win32" and perf_counter() - began > _SUSPECT  # its CPU clock ticks at 64 Hz
        return None if slow and session.spoilt_it(compiled) else answer
