"""Bias and penalties: what a request adds to the model's logits."""

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.params import SamplingParams


class Penalties:
    """Dense tables by token id, so that a few candidates and a whole row get the very same arithmetic."""

    def __init__(self, params: SamplingParams, prompt: list[int], vocabulary: int) -> None:
        self._params = params
        self._repeat = params.repeat_penalty or 1.0
        self._bias = np.zeros(vocabulary, np.float32)
        self._divisor = np.ones(vocabulary, np.float32)
        self._subtracted = np.zeros(vocabulary, np.float32)
        self._counts: dict[int, int] = {}
        for token, bias in (params.logit_bias or {}).items():
            self._bias[token] = bias
        self._divisor[prompt] = self._repeat
        # While nothing raises a logit, no token can climb into the backend's top k from outside.
        lowest = min(params.presence_penalty, params.frequency_penalty, self._repeat - 1)
        self.only_lower = bool(lowest >= 0 and self._bias.max() <= 0)

    @staticmethod
    def needed(params: SamplingParams) -> bool:
        repeats = params.repeat_penalty not in (None, 1)
        return bool(repeats or params.logit_bias or params.presence_penalty or params.frequency_penalty)

    def observe(self, token: int) -> None:
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self._divisor[token] = self._repeat
        self._subtracted[token] = self._params.presence_penalty + self._params.frequency_penalty * count

    def apply(self, values: NDArray[np.float32], ids: NDArray[np.int32] | slice) -> NDArray[np.float32]:
        values = values + self._bias[ids]
        if self._repeat != 1:
            divisor = self._divisor[ids]
            values = np.where(values > 0, values / divisor, values * divisor)
        values -= self._subtracted[ids]
        return values
