import json

import pytest

SHORT = ["--seconds", 0, "--depth", 128, "--finalists", 1, "--rounds", 3, "--threads", 1]


def test_tune_prints_its_tables_draws_them_and_saves_the_winner(forerun, model, tmp_path):
    picture = tmp_path / "tune.png"
    done = forerun(
        "tune", model, *SHORT, "--plot", picture, env={"FORERUN_PROFILES": str(tmp_path / "saved")}
    )
    assert done.returncode == 0
    [profile] = (tmp_path / "saved").iterdir()
    layouts = json.loads(profile.read_text())["layouts"]
    winner = "--compute-layout {compute} --kv-layout {prompt}-{decode}".format(**layouts)
    for text in ["synthetic", "raise --seconds", "a batch", "the default", winner, str(profile)]:
        assert text in done.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_bar_and_a_pipe_beside_it_gets_json(terminal, model, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with (tmp_path / "out").open("w") as out:
        screen = terminal("tune", model, *SHORT, "--no-save", "--json", stdout=out)
        screen.until("5/6")
        assert screen.process.wait(120) == 0
    report = json.loads((tmp_path / "out").read_text())
    assert (len(report["finalists"]), len(report["left_out"]), report["profile"]) == (2, 24, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "no/such/folder/plot.png"], "cannot write"),
        (["--kv-layout", "0213"], "--kv-layout has no effect"),
        (["--device", "reference"], "no layouts"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_opened(forerun, flags, cause):
    done = forerun("tune", "./absent.gguf", *flags)
    assert done.returncode == 1
    assert cause in done.stderr
