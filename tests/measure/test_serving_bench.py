import pytest
import tiny
from server.rig import Server

from forerun import LLM, ForerunError
from forerun.measure.serving.bench import reference, run
from forerun.measure.serving.clients import Target, TimedChat
from forerun.measure.serving.prompts import FreshPrompts
from forerun.measure.serving.trials import longest_pause, throughput
from forerun.measure.settings import ServingSettings
from forerun.models import open_checkpoint
from forerun.options import Options


def exchange(sent, arrivals, tokens=None):
    return TimedChat([], 0, sent=sent, arrivals=arrivals, tokens=tokens or len(arrivals))


def test_total_speed_counts_the_prefill_and_decode_speed_only_the_time_that_all_decode():
    load = throughput([exchange(0, [1, 2, 3, 4]), exchange(0, [2, 3, 4, 6], tokens=7)])
    assert vars(load) == {
        "total_tokens_per_second": 11 / 6,
        "decode_tokens_per_second": (2 + 2 * 2) / 2,
        "first_token_seconds": 1.5,
    }
    assert throughput([exchange(0, [1, 2]), exchange(0, [3, 4])]).decode_tokens_per_second is None


def test_a_pause_counts_only_while_the_long_prompt_runs_and_only_if_the_stream_outlasts_it():
    assert longest_pause(exchange(0, [1, 9, 10, 13, 14, 30]), exchange(9.5, [13.5])) == 3
    assert exchange(9.5, [13.5]).first_token_seconds == 4
    assert longest_pause(exchange(0, [1, 9, 10]), exchange(9.5, [13.5])) is None


def test_an_arm_is_set_against_one_that_drafts_as_it_does():
    a, a_off, b = arms = [Target.parse(name) for name in ("a", "a+off", "b")]
    assert reference(Target.parse("c"), arms) == [a]
    assert reference(Target.parse("c+off"), arms) == [a_off]
    assert reference(Target.parse("b+logprobs"), arms) == [b]


def test_servers_get_the_same_prompts_and_none_gets_one_twice(folder):
    prompts = FreshPrompts(open_checkpoint(folder).tokenizer, 0)
    first, second = ([prompts.take(place, "load") for _ in range(2500)] for place in "ab")
    assert first == second
    assert len(set(first)) == len(first)


def test_a_mistake_names_what_is_valid():
    with pytest.raises(ForerunError, match="off, logprobs"):
        Target.parse("library+fast")


def test_every_section_runs_against_a_real_server(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.measure.serving.bench.secrets.randbits", lambda bits: 0)
    folder = str(tiny.write_folder(tmp_path, max_position_embeddings=2048))
    options = {"threads": 1, "draft": "off"}
    server = Server(LLM(folder, **options))
    try:
        serving = ServingSettings(
            rounds=1,
            decode_tokens=4,
            url=["library", server.url, f"{server.url}+logprobs"],
            clients=2,
            long_prompt=32,
        )
        report = run(folder, Options(**options), serving, lambda text: None)
    finally:
        server.close()
    assert [[ratio.to for ratio in arm.ratios] for arm in report.one] == [[], ["library"], [server.url]]
    assert [arm.clients for arm in report.many] == [2, 2, 2, 1]
    assert [arm.arm for arm in report.pause] == list(serving.url)
    for turn in report.turn:
        assert 0 < turn.prefilled_tokens.median < turn.prompt_tokens.median - 96
