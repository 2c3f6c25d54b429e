import gc
import logging
import signal
from functools import partial

import hypothesis
import numpy as np
import pytest
import tiny

from forerun import LLM
from forerun.runtime.machine import usable_threads

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("campaign", max_examples=2000, derandomize=False, deadline=None)
hypothesis.settings.load_profile("seeded")

LONG_FILES = (
    "test_processes.py",
    "test_attention_cases.py",
    "test_same_bits.py",
    "test_run.py",
    "test_specinfer.py",
    "test_llama.py",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(usable_threads(), 4)  # each holds torch and a real model


def pytest_collection_modifyitems(items):
    """Workers take whole files, and end together if the long ones go first."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    # Ray's start has a fixed deadline, which it can miss while the other checks are still compiling.
    slow -= {path for path in slow if path.name == "test_two_replicas.py"}
    items.sort(key=lambda item: (item.path not in slow, item.path.name not in LONG_FILES))
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _no_files_of_the_user(tmp_path_factory):
    """No test, and no command that one starts, sees the user's profiles, settings, caches or Ollama store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_PROFILES", str(tmp_path_factory.mktemp("profiles") / "none"))
        patch.setenv("FORERUN_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


@pytest.fixture
def quick_closing(monkeypatch):
    """For tests that close many models, since each full collection would walk all of transformers."""
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))


@pytest.fixture(autouse=True)
def _no_log_level_left():
    """A command sets the level for its whole process, and here that goes on to other tests."""
    yield
    logging.getLogger("forerun").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Its context is long enough to cross a span of attention."""
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"), max_position_embeddings=1024)


@pytest.fixture(scope="session")
def kin_folder(tmp_path_factory):
    """The tiny model's first layer alone: a draft that is often right and often wrong."""

    def edit(tensors):
        whole = tiny.random_tensors(tiny.CONFIG, 0)
        tensors.update({name: whole[name] for name in tensors})

    path = tmp_path_factory.mktemp("kin")
    return tiny.write_folder(path, edit=edit, num_hidden_layers=1, max_position_embeddings=1024)


@pytest.fixture
def llm(tiny_folder):
    return LLM(tiny_folder, threads=1, draft="off")


@pytest.fixture
def reciting(tmp_path):
    """Makes a model that follows each token of `chain`, text or ids, with the next. No token may repeat."""

    def load(chain, options=None, **settings):
        ids = tiny.build_tokenizer().encode(chain).ids if isinstance(chain, str) else chain
        assert len(set(ids)) == len(ids)

        def edit(tensors):
            for name, value in tensors.items():
                if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                    value[:] = 0
            tensors["model.norm.weight"] = np.ones_like(tensors["model.norm.weight"])
            tensors["lm_head.weight"][ids[1:]] = 4 * tensors["model.embed_tokens.weight"][ids[:-1]]

        folder = tiny.write_folder(tmp_path / "reciting", edit=edit, tie_word_embeddings=False, **settings)
        return LLM(folder, **{"threads": 1, "draft": "off"} | (options or {}))

    return load


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizers library."""
    from forerun.load import Tokenizer

    lengths, real = [], Tokenizer._encode

    def encode(self, text, **settings):
        lengths.append(len(text))
        return real(self, text, **settings)

    monkeypatch.setattr(Tokenizer, "_encode", encode)
    return lengths
