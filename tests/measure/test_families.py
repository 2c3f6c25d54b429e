"""The commands, and a mesh, on models that are not shaped like Llama."""

import json

import families
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli import _dispatch

SHORT = "--rounds 1 --decode-tokens 3 --prefill-tokens 40"


@pytest.fixture
def command(tmp_path, capsys):
    def call(name, flags=""):
        assert _dispatch([name, str(tmp_path), "--threads", "1", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize("family", [families.HYBRID, "qwen3_moe"])
def test_hybrids_and_mixtures_are_described_and_measured(family, tmp_path, command, monkeypatch):
    monkeypatch.setattr(
        "forerun.measure.limits.MachineLimits.bandwidth", lambda self: 1e10
    )  # the probe is slow
    hybrid = family == families.HYBRID
    families.write(family, tmp_path, mtp=hybrid)
    model = command("info")["model"]
    assert (model["layers"], model["attention_layers"]) == (4 if hybrid else 2, 2)
    assert bool(model["recurrent_state_bytes"]) == hybrid
    assert len(command("bench", f"{SHORT} --only rows,python")["rows"]) == 10
    for fill in ("--fill", "--no-fill"):
        assert command("bench", f"{SHORT} --depth 150 {fill}")["prefill"]["tokens"] == 40
    arms = "--drafters auto --drafters window --drafters self --draft-rows 2"
    drafting = command("bench", f"--prompts builtin --task chat --per-task 1 --max-tokens 5 {arms}")
    described = drafting["setting"]["arms"]
    assert described["window"].startswith("window,")
    assert ("mtp" in described["auto"], "window" in described["auto"]) == (hybrid, not hybrid)
    assert command("eval", "--tokens 50 --stepwise")["text"]["likelihood"]["tokens"] == 49


@pytest.mark.parametrize("fill", ["--fill", "--no-fill"])
def test_a_sliding_model_is_measured_far_past_its_window_in_little_memory(fill, tmp_path, command):
    families.write("mistral", tmp_path, max_position_embeddings=100_000)
    flags = f"--rounds 1 --depth 12000 --only prefill --prefill-tokens 500 --memory 3MB {fill}"
    assert command("bench", flags)["prefill"]["tokens"] == 500


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_two_devices_run_any_plan_and_a_draft_changes_nothing(family, tmp_path):
    folder, prompt = families.write(family, tmp_path), list(range(3, 203))
    params = SamplingParams(max_tokens=16, seed=1, ignore_eos=True, logprobs=1)
    options = {"threads": 2, "attention_speculation": 0.8, "attention_window": 16}
    one, two, drafted = (
        LLM(folder, **options, **more).generate(prompt, params)
        for more in ({"devices": "cpu"}, {}, {"draft": ["self", "window"], "draft_rows": 3})
    )
    assert one.logprobs == two.logprobs == drafted.logprobs
    assert one.stats.attention_hit_rates == two.stats.attention_hit_rates
    assert any(two.stats.attention_hit_rates)
    assert drafted.stats.accepted


@pytest.mark.parametrize(("family", "cause"), [(families.HYBRID, "recurrent"), ("mistral", "sliding window")])
def test_a_model_with_nothing_to_guess_is_refused(family, cause, tmp_path):
    with pytest.raises(ForerunError, match=cause):
        LLM(families.write(family, tmp_path), attention_speculation=0.1)
