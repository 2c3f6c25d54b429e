import math
from dataclasses import fields

import numpy as np
import pytest

from forerun import ForerunError, SamplingParams
from forerun.sampling.params import complete

BAD = {
    "max_tokens": [-1, 1.5, "3", True],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-2, 0.5],
    "top_p": [-0.1, 1.1],
    "min_p": [-0.1, 1.1],
    "repeat_penalty": [0, -1],
    "repeat_last_n": [-2, 1.5],
    "presence_penalty": [101, None],
    "frequency_penalty": [-101, math.nan],
    "logit_bias": [[1], {1: math.inf}, {1: math.nan}, {1: "2"}, {"a": 1}, {-1: 1}, {10: 1}, {"9" * 5000: 1}],
    "stop": ["", ["a", ""], [1], 5, b"a"],
    "stop_token_ids": [5, "5", [10], [-1], [1.0], [True], [[1]]],
    "ignore_eos": [1, None],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "logprobs": [-1, True],
    "post_sampling_probs": ["yes"],
    "json_mode": ["yes", 1],
    "strict_schema": ["yes", 1],
    "json_schema": ["{}", True],
    "regex": [b"a", 1],
    "grammar": [["root"], 1],
    "prediction": [3, b"a", [1]],
}


@pytest.mark.parametrize("name", [item.name for item in fields(SamplingParams)])
def test_a_bad_value_gets_one_line_that_names(name):
    for value in BAD[name]:
        with pytest.raises(ForerunError, match=name) as caught:
            complete(SamplingParams(**{name: value}), {}, 10)
        assert "\n" not in str(caught.value)


def test_numpy_numbers_and_json_keys_are_read_as_plain_ones():
    params = SamplingParams(top_k=np.int64(3), top_p=np.float32(0.5), logit_bias={"7": np.float32("-inf")})
    assert (type(params.top_k), type(params.top_p), params.logit_bias) == (int, float, {7: -math.inf})


def test_banning_every_token_is_refused():
    with pytest.raises(ForerunError, match="bans every token"):
        complete(SamplingParams(logit_bias=dict.fromkeys(range(4), -math.inf)), {}, 4)


def test_the_request_goes_before_the_checkpoint_and_that_before_the_fallback():
    params = complete(SamplingParams(temperature=0, seed=0), {"temperature": 0.6, "top_p": 0.9}, 10)
    assert (params.temperature, params.seed, params.top_p, params.top_k) == (0, 0, 0.9, 0)
