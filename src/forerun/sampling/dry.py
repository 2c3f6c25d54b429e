"""DRY, "don't repeat yourself": a penalty on each token that would make a repeat longer."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.sampling.candidates import Edit, Ids, Values
from forerun.sampling.params import SamplingParams

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_LARGEST = 1e24  # finite in f32 under any temperature and penalty, so a token that a grammar forces is drawn

Guesses = tuple[int, ...]


class _Repeats(NamedTuple):
    """The earlier places that end as the text does."""

    ends: NDArray[np.intp]  # rising; each holds the text's last token
    lengths: NDArray[np.intp]  # how many tokens agree, up to and with that one
    unbroken: int  # tokens since the last breaker ended
    tail: bytes  # enough of the text's end to find a breaker that several tokens spell


class Dry:
    """Each token updates the repeats in one pass over the window, however long they are."""

    def __init__(self, params: SamplingParams, prompt: list[int], spell: Callable[[int], bytes]) -> None:
        self._params, self._spell = params, spell
        texts = DEFAULT_BREAKERS if params.dry_sequence_breakers is None else params.dry_sequence_breakers
        self._breakers = [text.encode() for text in texts]
        self._tail_size = max(map(len, self._breakers), default=1)
        self._exempt = cache(partial(_holds, self._breakers, spell))
        self._amount = cache(partial(_amount, params))
        self._window = params.dry_penalty_last_n
        prompt = prompt[self._start(len(prompt)) :]
        self._text, self._size = np.array(prompt, np.int32), len(prompt)  # guesses are written past its size
        self._repeats: dict[Guesses, _Repeats] = {(): self._of_prompt(prompt)}
        self._penalties: dict[Guesses, dict[int, float]] = {}

    @staticmethod
    def needed(params: SamplingParams) -> bool:
        return bool(params.dry_multiplier and params.dry_base >= 1 and params.dry_penalty_last_n)

    def observe(self, token: int) -> None:
        self._repeats, self._penalties = {(): self._after((token,))}, {}
        self._size += 1

    def penalties(self, guesses: Guesses) -> dict[int, float]:
        """What is subtracted from each token, were these guesses to come first."""
        if guesses not in self._penalties:
            self._penalties[guesses] = self._compute(guesses)
        return self._penalties[guesses]

    def edit(self, guesses: Guesses) -> Edit | None:
        if not (penalties := self.penalties(guesses)):
            return None

        def subtract(values: Values, ids: Ids | slice) -> Values:
            if not isinstance(ids, slice):
                return values - np.array([penalties.get(token, 0) for token in ids.tolist()], np.float32)
            values = values.copy()
            values[list(penalties)] -= np.array(list(penalties.values()), np.float32)
            return values

        return subtract

    def _start(self, size: int) -> int:
        return max(size - self._window, 0) if self._window >= 0 else 0

    def _compute(self, guesses: Guesses) -> dict[int, float]:
        repeats, allowed = self._after(guesses), self._params.dry_allowed_length
        size = self._size + len(guesses)
        start = self._start(size)
        if repeats.unbroken < allowed:
            return {}
        lengths = np.minimum(np.minimum(repeats.lengths, repeats.unbroken), repeats.ends + 1 - start)
        long = np.flatnonzero(lengths >= max(allowed, 1))
        long = long[lengths[long].argsort()]  # so that a token's longest repeat comes last
        longest = {} if allowed else dict.fromkeys(np.unique(self._text[start + 1 : size]).tolist(), 0)
        longest.update(zip(self._text[repeats.ends[long] + 1].tolist(), lengths[long].tolist(), strict=True))
        return {token: self._amount(length) for token, length in longest.items() if not self._exempt(token)}

    def _after(self, guesses: Guesses) -> _Repeats:
        """Leaves the guesses in the text, too."""
        size = self._size + len(guesses)
        if size > len(self._text):
            self._text = np.concatenate([self._text, np.zeros(size, np.int32)])
        self._text[self._size : size] = guesses
        known = next(n for n in range(len(guesses), -1, -1) if guesses[:n] in self._repeats)
        for n in range(known, len(guesses)):
            self._repeats[guesses[: n + 1]] = self._step(self._repeats[guesses[:n]], self._size + n)
        return self._repeats[guesses]

    def _step(self, before: _Repeats, at: int) -> _Repeats:
        token, start = self._text.item(at), self._start(at)
        ends = np.flatnonzero(self._text[start:at] == token) + start
        lengths = np.ones(len(ends), np.intp)
        if len(ends) and len(before.ends):
            grown = (self._text[before.ends + 1] == token) & (before.ends + 1 >= start)
            lengths[ends.searchsorted(before.ends[grown] + 1)] += before.lengths[grown]
        data = self._spell(token)
        unbroken = 0 if _breaks(self._breakers, before.tail, data) else before.unbroken + 1
        return _Repeats(ends, lengths, unbroken, (before.tail + data)[-self._tail_size :])

    def _of_prompt(self, prompt: list[int]) -> _Repeats:
        ends = np.flatnonzero(self._text[:-1] == self._text[-1:])
        agreeing = _z_values(prompt[::-1], (len(prompt) - 1 - ends[::-1]).tolist())
        parts = [self._spell(token) for token in prompt]
        text = b"".join(parts)
        broken = max((at + len(x) for x in self._breakers if (at := text.rfind(x)) >= 0), default=0)
        unbroken = len(prompt) - bisect_left([0, *accumulate(map(len, parts))], broken)
        return _Repeats(ends, np.array(agreeing[::-1], np.intp), unbroken, text[-self._tail_size :])


def _amount(params: SamplingParams, length: int) -> float:
    growth = _native.exp((length - params.dry_allowed_length) * _native.log(params.dry_base))
    return min(params.dry_multiplier * growth, _LARGEST)


def _holds(breakers: list[bytes], spell: Callable[[int], bytes], token: int) -> bool:
    return _breaks(breakers, b"", spell(token))


def _breaks(breakers: list[bytes], tail: bytes, data: bytes) -> bool:
    """Whether a breaker ends in `data`."""
    text = tail + data
    return any(text.find(x, max(len(tail) - len(x) + 1, 0)) >= 0 for x in breakers)


def _z_values(text: list[int], places: list[int]) -> list[int]:
    """How far the text agrees with its own start, from each later place that holds its first token.

    This is the Z algorithm, which is linear since it reads no part of the furthest match twice.
    """
    found: dict[int, int] = {}
    left = right = 0
    for place in places:
        length = min(found[place - left], right - place) if place < right else 0
        while place + length < len(text) and text[length] == text[place + length]:
            length += 1
        found[place] = length
        if place + length > right:
            left, right = place, place + length
    return list(found.values())
