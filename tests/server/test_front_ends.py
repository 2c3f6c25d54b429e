"""The sampling fields as SillyTavern, KoboldCpp's clients and text-generation-webui's send them."""

import pytest
import tiny
from server.test_every_protocol import BODIES, TEXT, post, text

from forerun import SamplingParams

Q, Z = (tiny.TOKENS.index(letter) for letter in "qz")
# What SillyTavern sends for samplers that its user has not touched.
UNTOUCHED = {
    **dict.fromkeys(("typical_p", "typical", "tfs", "smoothing_curve", "guidance_scale", "rep_pen_slope"), 1),
    **dict.fromkeys(("rep_pen", "repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("skew", "min_tokens", "min_length", "smoothing_factor", "top_a", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "mirostat", "mirostat_mode", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("nsigma", "top_n_sigma", "min_keep", "xtc_probability", "max_tokens_second"), 0),
    **dict.fromkeys(("dry_multiplier", "dry_penalty_last_n", "rep_pen_range", "repetition_penalty_range"), 0),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "do_sample", "temperature_last"), True),
    **dict.fromkeys(("ban_eos_token", "ignore_eos", "early_stopping"), False),
    **dict.fromkeys(("custom_token_bans", "negative_prompt", "grammar"), ""),
    **{name: [] for name in ("banned_strings", "stopping_strings", "stop")},
    "repeat_last_n": 0,
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "truncation_length": 8192,
}
WEBUI = [
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "temperature"),
    *("dynamic_temperature", "quadratic_sampling", "top_n_sigma", "top_k", "top_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "tfs", "top_a", "min_p", "adaptive_p", "mirostat", "xtc"),
    *("encoder_repetition_penalty", "no_repeat_ngram"),
]
LLAMA = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
HOT = {"temperature": 3, "min_p": 0.3}
DRY = {"dry_multiplier": 50, "dry_allowed_length": 1, "logit_bias": {Q: 40}}


@pytest.mark.parametrize("path", BODIES)
def test_untouched_samplers_change_nothing(server, path):
    plain = text(server, path)
    for order in (
        {"samplers": [*LLAMA, "adaptive_p"]},
        {"sampler_priority": WEBUI},
        {"sampler_order": [6, 0, 1, 3, 4, 2, 5]},
    ):
        assert text(server, path, **UNTOUCHED, **order) == plain


@pytest.mark.parametrize("path", BODIES)
def test_every_protocol_bans_strings(server, path):
    fields = {"temperature": 0, "logit_bias": {Q: 90, Z: 60}}
    assert text(server, path, **fields, banned_strings=["QQQ", ""]) == "qqz" * 10


@pytest.mark.parametrize(
    ("sent", "meant", "both"),
    [
        ({"typical": 0.3}, {"typical_p": 0.3}, {}),
        ({"typ_p": 0.3}, {"typical_p": 0.3}, {}),
        ({"nsigma": 0.5}, {"top_n_sigma": 0.5}, {}),
        ({"mirostat_mode": 2}, {"mirostat": 2}, {"mirostat_tau": 1, "mirostat_eta": 0.3}),
        ({"xtc_probability": 1}, {"xtc_probability": 1}, {"xtc_threshold": 0.001}),
        ({"do_sample": False}, {"temperature": 0}, {}),
        ({"grammar_string": 'root ::= "a"+'}, {"grammar": 'root ::= "a"+'}, {}),
        ({"stopping_strings": ["qq"]}, {"stop": "qq"}, {"logit_bias": {Q: 40}}),
        ({"banned_tokens": ["qq"]}, {"banned_strings": "qq"}, {"logit_bias": {Q: 40}}),
        ({"temperature_last": True}, {"samplers": LLAMA}, HOT),
        ({"samplers": "mt"}, {"samplers": LLAMA}, HOT),
        ({"samplers": "min-p;temp"}, {"samplers": LLAMA}, HOT),
        ({"sampler_priority": "min_p,\ntop_k"}, {"samplers": LLAMA}, HOT),
        ({"sampler_priority": WEBUI, "temperature_last": True}, {"samplers": LLAMA}, HOT),
        ({"sampler_order": [6, 0, 1, 3, 4, 2, 5]}, {"samplers": LLAMA}, HOT),
        ({"dry_sequence_breakers": '["q"]'}, {"dry_sequence_breakers": ["q"]}, DRY),
        ({"dry_sequence_breakers": '"\\n", "q"'}, {"dry_sequence_breakers": ["q"]}, DRY),
        ({"dry_sequence_breakers": "*,q"}, {"dry_sequence_breakers": ["q"]}, DRY),
        ({"dry_penalty_last_n": 0}, {"dry_multiplier": 0}, DRY),
        (
            {"sampler_priority": WEBUI, "dry_multiplier": 50, "dry_penalty_last_n": 0},
            {"dry_multiplier": 50},
            {"logit_bias": {Q: 40}},
        ),
        (
            {"sampler_priority": WEBUI, "rep_pen": 900, "repeat_last_n": 0, "repetition_penalty_range": 0},
            {"repeat_penalty": 900},
            {"logit_bias": {Q: 40}},
        ),
    ],
    ids="+".join,
)
def test_a_front_ends_spelling_means_our_setting(server, sent, meant, both):
    answer = server.llm.generate("Hi", SamplingParams(max_tokens=30, seed=1, **both | meant)).text
    assert text(server, TEXT, **both | sent) == answer != text(server, TEXT, **both)


@pytest.mark.parametrize("path", [TEXT, "/completion"])
@pytest.mark.parametrize("banned", [f"{Q}, 7", [Q]])
def test_custom_token_bans_join_the_bias(server, path, banned):
    assert text(server, path, logit_bias={Q: 90, Z: 60}, custom_token_bans=banned) == "z" * 30


@pytest.mark.parametrize(
    "fields",
    [
        {"sampler_order": [7]},
        {"sampler_priority": ["top_q"]},
        {"samplers": "kk"},
        {"custom_token_bans": "1,a"},
        {"banned_strings": ["a" * 300]},
    ],
    ids=lambda x: next(iter(x)),
)
def test_a_bad_value_is_refused_under_its_own_name(server, fields):
    reply = post(server, TEXT, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(fields)))


def test_the_settings_of_a_reply_repeat_it(server):
    fields = {**HOT, **DRY, "samplers": "mdxt", "xtc_probability": 0.5, "banned_strings": ["qq"]}
    first = post(server, "/completion", **fields).json()
    assert first["generation_settings"]["samplers"] == ["min_p", "dry", "xtc", "temperature"]
    assert text(server, "/completion", **first["generation_settings"]) == first["content"]
