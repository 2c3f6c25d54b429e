import itertools
import math

import numpy as np
import pytest

from forerun import _native
from forerun.sampling.noise import first_key, next_key


def test_the_noise_is_pinned():
    """A change here changes the text of every seed."""
    pairs = [(0, 0), (1, 2), (2**64 - 1, 49151)]
    assert [next_key(*pair) for pair in pairs] == [
        5197578548964807871,
        13665441387248026780,
        6591236563664076049,
    ]
    assert first_key(1, [5, 6, 7]) == 12339600276941467513
    assert [_native.gumbel(*pair).hex() for pair in pairs] == [
        "0x1.0b1db1903842cp+1",
        "0x1.c34ff42af64e0p+1",
        "0x1.02dde804b91aap+0",
    ]


KEYS = {
    "seeds": lambda n: [first_key(seed, [1]) for seed in range(n)],
    "choices": lambda n: [first_key(0, [1], choice) for choice in range(n)],
    "prompts": lambda n: [first_key(0, [token, 1]) for token in range(n)],
    "positions": lambda n: list(itertools.accumulate([0] * n, next_key)),
}


@pytest.mark.parametrize("across", KEYS)
def test_noise_is_gumbel_and_independent_across(across):
    count = 10_000
    keys = KEYS[across](count)
    uniform = np.exp(-np.exp(-np.array([[_native.gumbel(key, token) for token in range(3)] for key in keys])))
    assert len(np.unique(uniform)) == uniform.size
    assert np.abs(np.sort(uniform, axis=None) - np.linspace(0, 1, uniform.size)).max() < 2 / math.sqrt(
        uniform.size
    )
    correlations = np.corrcoef(np.hstack([uniform[:-1], uniform[1:]]).T) - np.eye(6)
    assert np.abs(correlations).max() < 4 / math.sqrt(count)


def test_seed_choice_and_tokens_cannot_stand_in_for_each_other():
    keys = {
        first_key(seed, tokens, choice) for seed, choice, *tokens in itertools.product(range(8), repeat=4)
    }
    assert len(keys) == 8**4


def test_exp_and_log_agree_with_the_standard_library():
    rng = np.random.default_rng(0)
    for x in [*rng.uniform(-700, 700, 2000), *rng.normal(0, 1, 2000)]:
        assert math.isclose(_native.exp(x), math.exp(x), rel_tol=1e-14)
    for x in [*np.exp(rng.uniform(-700, 700, 2000)), *rng.uniform(0.5, 2, 2000), 1 - 2**-53, 2**-53]:
        assert math.isclose(_native.log(x), math.log(x), rel_tol=1e-14)
    assert (_native.exp(0), _native.exp(-1e9), _native.exp(-math.inf), _native.log(1)) == (1, 0, 0, 0)
