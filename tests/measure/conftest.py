import json

import pytest
import tiny

from forerun.engine import Engine
from forerun.options import Options


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("measure") / "tiny")


@pytest.fixture(scope="session")
def model(folder):
    return str(tiny.write_gguf(folder, folder.with_suffix(".gguf")))


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr("forerun.measure.rounds._SETTLE_SECONDS", 0)
    monkeypatch.setattr("forerun.measure.synthetic._SAMPLE_SECONDS", 0)


@pytest.fixture
def prompts(tmp_path):
    entries = [("a", "one two one two"), ("a", "three"), ("b", "four five")]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"category": task, "turns": [text]}) for task, text in entries))
    return str(path)


@pytest.fixture
def engine(tiny_folder):
    with Engine(tiny_folder, Options(threads=1, draft="off")) as loaded:
        yield loaded
