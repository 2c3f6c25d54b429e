"""Layouts, profiles and pinned costs change speed alone: an edited one gives the same text, or is refused."""

import json
from pathlib import Path

import pytest
from engine.rig import core_of
from stress.mutation import answered_or_refused, fuzz, mutated

from forerun import LLM, SamplingParams
from forerun.plan.layout import Layouts
from forerun.runtime.profile import save_layouts

COSTS = Path(__file__).parents[1] / "runtime" / "fixtures" / "draft-costs-v1.json"


def answer(folder, **options):
    llm = LLM(folder, **{"threads": 1, "draft": "off"} | options)
    output = llm.generate([5, 6, 7] * 21, SamplingParams(max_tokens=4, seed=1, logprobs=1))
    return output.token_ids, output.logprobs


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return answer(tiny_folder)


def damaged(document, random):
    data = json.dumps(mutated(document, random) if random.random() < 0.8 else document).encode()
    if random.random() < 0.3:
        at = random.randrange(len(data))
        patch = random.choice([b"", b"\0", b"\xff", b"[" * 9999, b"9" * 9999, b"e-19", b"\\n"])
        data = data[:at] + patch + data[at + random.choice([0, 1, 999]) :]
    return data


@fuzz(0.5)
def test_a_layout(tiny_folder, expected, random):
    def order():
        return "".join(random.sample("0123", 4))

    parts = [random.choice([order(), order(), "tiled"]) for _ in range(random.randint(1, 2))]
    if random.random() < 0.5:
        parts.insert(
            random.randint(0, 2), random.choice(["", "auto", "0124", "012", "０123", order() + "\n"])
        )
    options = {"kv_layout": "-".join(parts), "compute_layout": random.choice(["0123", "0213", "auto"])}
    with answered_or_refused():
        assert (
            answer(tiny_folder, **mutated(options, random) if random.random() < 0.3 else options) == expected
        )


@pytest.fixture(scope="module")
def profile(tiny_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_PROFILES", str(tmp_path_factory.mktemp("profiles")))
        plan = core_of(LLM(tiny_folder, threads=1, draft="off")).runner.plan
        path = save_layouts(plan, 1, Layouts("0213", "0213", "3210"))
        yield path, json.loads(path.read_bytes())


@fuzz(0.5)
def test_a_profile_never_stops_a_model(tiny_folder, expected, profile, random):
    path, document = profile
    path.write_bytes(damaged(document, random))
    assert answer(tiny_folder) == expected


@fuzz(0.5)
def test_pinned_costs(tiny_folder, expected, tmp_path_factory, random):
    path = tmp_path_factory.getbasetemp() / "costs.json"
    path.write_bytes(damaged(json.loads(COSTS.read_bytes()), random))
    with answered_or_refused():
        assert answer(tiny_folder, draft=["lookup", "self"], draft_costs=path) == expected
