import json


def test_every_measure_is_laid_out_and_is_in_the_json(forerun, folder, tmp_path):
    (tmp_path / "text").write_text("Some words to score, and to hide a number in. " * 10, encoding="utf-16")
    (tmp_path / "lines").write_text('{"prompt": "Hi", "reference": "Hello"}\n')
    command = ["eval", folder, "--threads", 1, "--weights", "q4", "--text", tmp_path / "text", "--stepwise"]
    command += ["--references", tmp_path / "lines", "--max-tokens", 4, "--retrieval", 250, "--places", 2]
    result, shown = json.loads(forerun(*command, "--json").stdout), forerun(*command).stdout
    assert [result[side]["options"]["weights"] for side in ("candidate", "baseline")] == ["q4", "bf16"]
    assert f"{result['text']['likelihood']['divergence']['kl']['value']:.3g} +/- " in shown
    assert f"same text  {result['rouge']['same_text']} of 1" in shown
    assert [trial["length"] for trial in result["retrieval"]] == [250, 250]
    assert shown.split()[-7:] == ["all", "0", "of", "2", "0", "of", "2"]


def test_without_a_baseline_there_is_perplexity_alone(forerun, model):
    shown = forerun("eval", model, "--threads", 1, "--tokens", 40, "--baseline", "none").stdout
    assert "39 tokens of builtin" in shown
    assert "perplexity" in shown
    assert "KL" not in shown


def test_a_disk_cache_in_the_environment_is_not_used(forerun, model, tmp_path):
    env = {"FORERUN_DISK_CACHE": "1GB", "FORERUN_HOME": str(tmp_path / "home")}
    done = forerun("eval", model, "--threads", 1, "--tokens", 40, "--baseline", "none", env=env)
    assert (done.returncode, (tmp_path / "home").exists()) == (0, False)
