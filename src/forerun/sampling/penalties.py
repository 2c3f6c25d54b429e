"""Bias and penalties: what a request adds to the model's logits."""

from collections import Counter, deque

import numpy as np

from forerun.sampling.candidates import Ids, Values
from forerun.sampling.params import SamplingParams


class Penalties:
    """Dense tables by token id, so that a few candidates and a whole row get the very same arithmetic."""

    def __init__(self, params: SamplingParams, prompt: list[int], vocabulary: int) -> None:
        self._params = params
        self._repeat = params.repeat_penalty or 1.0
        self._bias = np.zeros(vocabulary, np.float32)
        self._divisor = np.ones(vocabulary, np.float32)
        self._subtracted = np.zeros(vocabulary, np.float32)
        self._counts: Counter[int] = Counter()  # of the answer's tokens that are in the window
        self._window = params.repeat_last_n
        if self._window >= 0:
            prompt = prompt[max(len(prompt) - self._window, 0) :]
        self._prompt_counts = Counter(prompt)
        # The window's tokens, each with where it is counted.
        self._recent = deque((token, self._prompt_counts) for token in (prompt if self._window >= 0 else ()))
        for token, bias in (params.logit_bias or {}).items():
            self._bias[token] = bias
        self._divisor[prompt] = self._repeat
        # While nothing raises a logit, no token can climb into the backend's top k from outside.
        lowest = min(params.presence_penalty, params.frequency_penalty, self._repeat - 1)
        self.penalties_lower, self.bias_lowers = lowest >= 0, bool(self._bias.max() <= 0)

    @staticmethod
    def needed(params: SamplingParams) -> bool:
        repeats = params.repeat_penalty not in (None, 1)
        return bool(repeats or params.presence_penalty or params.frequency_penalty)

    def observe(self, token: int) -> None:
        self._count(token, self._counts, 1)
        if self._window >= 0:
            self._recent.append((token, self._counts))
            if len(self._recent) > self._window:
                self._count(*self._recent.popleft(), -1)

    def _count(self, token: int, counts: Counter[int], change: int) -> None:
        counts[token] += change
        count, params = self._counts[token], self._params
        self._divisor[token] = self._repeat if count or self._prompt_counts[token] else 1
        self._subtracted[token] = params.presence_penalty + params.frequency_penalty * count if count else 0

    def biased(self, values: Values, ids: Ids | slice) -> Values:
        return values + self._bias[ids]

    def penalized(self, values: Values, ids: Ids | slice) -> Values:
        if self._repeat != 1:
            divisor = self._divisor[ids]
            values = np.where(values > 0, values / divisor, values * divisor)
        return values - self._subtracted[ids]
