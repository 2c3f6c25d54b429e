import pytest

from forerun.backends.cpu import CpuBackend
from forerun.measure import attention, switches
from forerun.measure.settings import SWITCHES, AttentionSettings, SwitchSettings
from forerun.options import Options, Switches
from forerun.sampling.sampler import Sampler


def on_model(model, switch):
    wanted = SwitchSettings(ab=switch, depth=["70"], rounds=2, decode_tokens=3, prefill_tokens=10)
    return switches.run(model, Options(threads=1), wanted, str)


def on_attention(model, switch):
    wanted = AttentionSettings(rounds=2, ab=switch, depth=["70"], shape=["2x32x2"], kv_types=["q8"])
    return attention.run(None, Options(threads=1), wanted, str)


@pytest.fixture
def configured(monkeypatch):
    seen, configure = [], CpuBackend.configure

    def record(self, compute, switches):
        seen.append(switches)
        configure(self, compute, switches)

    monkeypatch.setattr(CpuBackend, "configure", record)
    return seen


@pytest.mark.parametrize(("run", "switch"), [*((on_model, x) for x in SWITCHES), (on_attention, "scan-once")])
def test_one_switch_alone_changes_and_the_arms_take_turns(model, configured, run, switch):
    report = run(model, switch)
    on, off = Switches(), Switches(**{switch.replace("-", "_"): False})
    assert configured[-12:] == [on, off, off, on, on, off] * 2
    assert [row.same_result for row in report.comparisons] == [True, True]
    assert not report.failure


def test_the_prefilter_switch_reaches_the_sampler(model, monkeypatch):
    seen, make = [], Sampler.__init__

    def record(self, params, tokens, vocabulary, prefilter, *more):
        seen.append(prefilter)
        make(self, params, tokens, vocabulary, prefilter, *more)

    monkeypatch.setattr(Sampler, "__init__", record)
    on_model(model, "prefilter")
    assert seen[-6:] == [True, False, False, True, True, False]


@pytest.mark.parametrize("run", [on_model, on_attention])
def test_a_switch_that_changes_a_result_is_a_fault(model, configured, monkeypatch, run):
    sound = CpuBackend.run

    def faulty(self, batch):
        logits = sound(self, batch)
        if configured and not configured[-1].alignment:
            logits = type(logits)(
                logits.top_ids, logits.top_values, logits.log_sums + 1e-6, logits.whole + 1e-6
            )
        return logits

    monkeypatch.setattr(CpuBackend, "run", faulty)
    assert "alignment CHANGED THE RESULT" in run(model, "alignment").failure
