import pytest

from forerun import ForerunError
from forerun.measure import restart
from forerun.measure.settings import RestartSettings
from forerun.options import Options


def run(folder, tokens):
    settings = RestartSettings(rounds=1, prefill_tokens=tokens)
    return restart.run(str(folder), Options(threads=1, draft="off"), settings, lambda text: None)


def test_new_processes_get_the_prompt_from_a_cache_that_is_then_deleted(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path))
    report = run(tiny_folder, 100)
    cold, *restarts = report.arms.values()
    assert (cold.cached_tokens, {x.cached_tokens for x in restarts}) == (0, {99})
    assert (report.same_bits, report.failure, [*tmp_path.iterdir()]) == (True, None, [])


def test_a_prompt_that_leaves_no_room_for_the_answer_is_refused(tiny_folder):
    with pytest.raises(ForerunError, match="needs 1033 tokens, and the context holds 1024"):
        run(tiny_folder, 1000)
