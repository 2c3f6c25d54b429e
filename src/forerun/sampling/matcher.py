"""Follows a request's sequences through its grammar, in processes that last only while it runs."""

import itertools
import threading
from contextlib import suppress
from typing import Any

from forerun.errors import ForerunError
from forerun.sampling.grammar import MEMORY, Grammar, Grammars, State
from forerun.sampling.process import Process, unavailable

# Seconds of CPU time: the most that can be saved up, and what each call earns. The engine waits for these.
_MASKS = 0.4, 0.02
_HINTS = 0.2, 0.005


class Session:
    """A request's two processes. Guesses go to the second, so that none can fail the request."""

    def __init__(self, grammars: Grammars, grammar: Grammar) -> None:
        self.start = grammar.start
        self.keys = itertools.count()
        self._grammars, self._grammar = grammars, grammar
        self._users: set[object] = set()
        self._masks: Process | None = None
        self._hints: Process | None = None
        self._hinting = True
        self._spent = False  # one choice has met a limit, and so have all
        self._failure: ForerunError | None = None
        self._reviving: threading.Thread | None = None
        self._revived: Process | None = None

    def join(self, user: object) -> bool:
        """False, for now, if the grammar lost its process in the queue: the engine never waits to compile."""
        self._users.add(id(user))
        if self._reviving and self._reviving.is_alive():
            return False
        if self._masks or self._failure or self._spent:
            return True
        revived, self._revived = self._revived, None
        if compiled := revived or self._grammar.process:
            try:
                self._masks = _limited(compiled, _MASKS)
                return True
            except OSError as error:
                self._grammar.process = None
                if revived:
                    self._failure = unavailable(error)
                    return True
        self._reviving = threading.Thread(target=self._revive, name="forerun-grammar", daemon=True)
        try:
            self._reviving.start()
        except RuntimeError as error:
            self._failure = unavailable(error)
        return False

    def leave(self, user: object) -> None:
        self._users.discard(id(user))
        if not self._users:
            for process in filter(None, (self._masks, self._hints)):
                process.close()
            self._masks = self._hints = self._revived = None

    def advance(self, key: int, token: int, tentative: bool) -> State | None:
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if not self._spent:
            assert self._masks
            with suppress(OSError):
                state = self._masks.call("advance", key, token, tentative)
                return None if state is None else State(*state)
        self._spent, self._hinting = True, False
        limits = f"{_MASKS[0]} s of CPU time at once, {_MASKS[1]} s a token or {MEMORY >> 20} MiB"
        return State(b"", False, False, f"it crashed, or took over {limits}; simplify it")

    def hint(self, method: str, *arguments: Any) -> Any:
        """None once a guess has proved too costly."""
        if self._masks and self._hinting:
            with suppress(OSError):
                self._hints = self._hints or _limited(self._masks, _HINTS)
                return self._hints.call(method, *arguments)
            self._hinting = False
        return None

    def _revive(self) -> None:
        try:
            self._revived = self._grammars.process(self._grammar)
        except ForerunError as error:
            self._failure = type(error)(str(error))


class Matcher:
    """One sequence's place in the grammar. It moves only between `join` and `leave`."""

    def __init__(self, session: Session) -> None:
        self.state = session.start
        self._session, self._key = session, next(session.keys)
        self._news: list[int] = []  # tokens taken, of which the lookahead has not heard
        self._verdicts: dict[tuple[int, ...], dict[int | None, bool]] = {}  # from here, by the guesses before

    def advance(self, token: int, tentative: bool) -> bool:
        """False if a tentative token does not fit."""
        if (state := self._session.advance(self._key, token, tentative)) is None:
            return False
        self.state = state
        self._news.append(token)
        self._verdicts.clear()
        return True

    def forced(self, guesses: list[int]) -> list[int]:
        return self._hint("forced", guesses) or []

    def permitted(self, guesses: list[int], tokens: list[int | None]) -> list[bool] | None:
        """A token of None stands for the end. Drafters offer much the same tokens, so each is asked once."""
        known = self._verdicts.setdefault(tuple(guesses), {})
        if unknown := [token for token in tokens if token not in known]:
            if (found := self._hint("permitted", guesses, unknown)) is None:
                return None
            known.update(zip(unknown, found, strict=True))
        return [known[token] for token in tokens]

    def _hint(self, method: str, *arguments: Any) -> Any:
        news, self._news = self._news, []
        return self._session.hint(method, self._key, news, *arguments)


def _limited(parent: Process, seconds: tuple[float, float]) -> Process:
    process = parent.fork()
    process.call("limit_time", *seconds)
    return process
