import math
from dataclasses import fields, replace

import numpy as np
import pytest
from pydantic import BaseModel, Field

from forerun import ForerunError, SamplingParams
from forerun.sampling.params import complete


class Vessel(BaseModel):
    name: str = Field(max_length=3)
    crew: int = Field(ge=1, le=9)


class Opaque(BaseModel, arbitrary_types_allowed=True):
    values: np.ndarray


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
    "typical_p": [-0.1, 1.1],
    "top_n_sigma": [math.nan, "1"],
    "xtc_probability": [-0.1, 1.1],
    "xtc_threshold": [-0.1, 1.1],
    "dry_multiplier": [-1, math.inf],
    "dry_base": [-1, None],
    "dry_allowed_length": [-1, 1.5],
    "dry_penalty_last_n": [-2, 1.5],
    "dry_sequence_breakers": [[""], [1], ["\ud800"], ["a"] * 257],
    "mirostat": [3, True],
    "mirostat_tau": [-1, math.nan],
    "mirostat_eta": [-1, math.nan],
    "samplers": [["top_q"], "top_k;top-k", [1], 5],
    "banned_strings": ["", [1], ["a\ufffd"], ["a" * 257], ["a"] * 2049],
    "n_indent": [-1, 0.5],
    "t_max_predict_ms": [-2, math.nan],
    "logit_bias": [[1], {1: math.inf}, {1: math.nan}, {1: "2"}, {"a": 1}, {-1: 1}, {10: 1}, {"9" * 5000: 1}],
    "stop": ["", ["a", ""], [1], 5, b"a"],
    "stop_token_ids": [5, "5", [10], [-1], [1.0], [True], [[1]]],
    "ignore_eos": [1, None],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "logprobs": [-1, True],
    "post_sampling_probs": ["yes"],
    "json_mode": ["yes", 1],
    "strict_schema": ["yes", 1],
    "json_schema": ["{}", True, dict, BaseModel, Opaque, Vessel(name="a", crew=1)],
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


def test_an_answer_to_a_pydantic_class_is_one_of_its_instances(llm):
    params = SamplingParams(json_schema=Vessel, seed=1, max_tokens=200)
    assert params.json_schema == replace(params, seed=2).json_schema == Vessel.model_json_schema()
    assert 1 <= Vessel.model_validate_json(llm.generate("A ship:", params).text).crew <= 9


@pytest.mark.parametrize("given", ["top_k;typ_p;temperature", ["top-k, Typical_P", "temp"]])
def test_samplers_are_read_under_any_of_their_names(given):
    assert SamplingParams(samplers=given).samplers == ("top_k", "typ_p", "temperature")


def test_banning_every_token_is_refused():
    with pytest.raises(ForerunError, match="bans every token"):
        complete(SamplingParams(logit_bias=dict.fromkeys(range(4), -math.inf)), {}, 4)


def test_the_request_goes_before_the_checkpoint_and_that_before_the_fallback():
    params = complete(SamplingParams(temperature=0, seed=0), {"temperature": 0.6, "top_p": 0.9}, 10)
    assert (params.temperature, params.seed, params.top_p, params.top_k) == (0, 0, 0.9, 0)
