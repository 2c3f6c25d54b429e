"""`cold_start`, by counts. Pinned costs take the clock out of drafting, so its guesses repeat."""

import pytest
from engine.rig import write_costs

from forerun import LLM
from forerun.speculate.drafters.model import DraftModel

ASK = {"prompt": "one two three " * 12, "max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def start(serve, tiny_folder, kin_folder, tmp_path):
    """Starts a server with every kind of memory, and gives a way to ask it."""

    def start():
        drafters = ["lookup", "suffix", "recycle", kin_folder]
        server = serve(LLM(tiny_folder, threads=1, draft=drafters, draft_costs=costs))

        def ask(**more):
            body = ASK | {"return_guesses": True, "timings": True} | more
            reply = server.http.post("/v1/completions", json=body).json()
            server.wait_idle()
            (choice,), timings = reply["choices"], reply["timings"]
            counts = {name: timings[name] for name in ("cache_n", "draft_n", "draft_n_accepted")}
            return counts | {name: choice[name] for name in ("token_ids", "guessed_by")}

        return ask

    costs = write_costs(tmp_path)
    return start


def test_a_cold_start_guesses_as_a_new_server_does_however_often_the_prompt_was_asked(start):
    ask = start()
    new, again = ask(), ask()
    assert again["draft_n_accepted"] > new["draft_n_accepted"] > 0
    assert [ask(cold_start=True) for _ in range(3)] == [new] * 3


def test_a_cold_start_neither_wipes_nor_adds_to_what_other_requests_have_taught(start):
    disturbed, undisturbed = start(), start()
    assert disturbed() == undisturbed()
    disturbed(cold_start=True)
    assert disturbed() == undisturbed()


def test_a_draft_model_reads_a_cold_prompt_anew(start, monkeypatch):
    adopted, catch_up = [], DraftModel.catch_up

    def noting(self, root, *more):
        ready = catch_up(self, root, *more)
        adopted.append(self._readings[root.context].adopted)
        return ready

    monkeypatch.setattr(DraftModel, "catch_up", noting)
    ask = start()
    ask(), ask()
    assert any(adopted)
    adopted.clear()
    ask(cold_start=True)
    assert set(adopted) == {0}
