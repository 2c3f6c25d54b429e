import math
import shutil
from pathlib import Path

import pytest
from stores import put_in_cache, put_in_ollama

from forerun import ForerunError
from forerun.host.catalog import Catalog
from forerun.host.entry import Overrides, ReadOnlyModelError, UnknownModelError

FIXTURE = Path(__file__).parent / "fixtures" / "models-v1.toml"


@pytest.fixture
def config(machine, tiny_gguf):
    (machine / "home" / "weights").mkdir()
    shutil.copy(tiny_gguf, machine / "home" / "weights")
    return Path(shutil.copy(FIXTURE, machine / "home" / "models.toml"))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_of_version_1_opens_however_it_was_saved(config, machine, tiny_gguf, encoding, newline):
    config.write_text(FIXTURE.read_text("utf-8"), encoding, newline=newline)
    put_in_cache(machine / "hub", "owner/repo", {"m-Q8_0.gguf": tiny_gguf.read_bytes()})
    pirate, qwen = Catalog().get("pirate"), Catalog().get("Qwen2.5:7B")
    assert (pirate.source, pirate.origin) == (str(config.parent / "weights" / "tiny.gguf"), "config")
    assert (pirate.system, pirate.keep_alive) == ("You are a pirate.\nAnswer briefly.", 5400)
    assert pirate.settings == {
        "context": 512,
        "kv": "q8",
        "draft": ["lookup", str(config.parent / "weights" / "small.gguf")],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert pirate.sampling == {"temperature": 0.2, "stop": ["Arr", "Ahoy"], "logit_bias": {"5": -math.inf}}
    assert (qwen.name, qwen.keep_alive, Path(qwen.source).name) == ("qwen2.5:7b", math.inf, "m-Q8_0.gguf")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "has version 2"),
        ("version = true", "has version True"),
        ("[models.a\n", "not valid TOML.*line 1"),
        ('[model.a]\nmodel = "m"', "'model' is out of place"),
        ('[models]\na = "m"', "model 'a': it must be a table"),
        ("[models.a]\ncontext = 5", "model 'a': it needs `model`"),
        ('[models.a]\nmodel = "m"\ntemprature = 1', "no key 'temprature'; did you mean 'temperature'"),
        ('[models.a]\nmodel = "m"\nnum_ctx = 1', "did you mean 'context'"),
        ('[models.a]\nmodel = "m"\n_switches = 1', "no key '_switches'"),
        ('[models.a]\nmodel = "m"\n[models.a.options]\nkv = "q8"', "put its keys beside `model`"),
        ('[models.llama3.2]\nmodel = "m"', r'needs quotes, as in \[models."llama3.2"\]'),
        ('[models.a]\nmodel = "m"\nkv = "q3"', "kv must be one of f16, q8, q4"),
        ('[models.a]\nmodel = "m"\ntop_p = 2', "top_p must be a number from 0 to 1"),
        ('[models.a]\nmodel = "m"\ndraft = 3', "draft must be text"),
        ('[models.a]\nmodel = "m"\nsystem = 3', "system must be text"),
        ('[models.a]\nmodel = "m"\nkeep_alive = "soon"', "keep_alive must be"),
        ('[models."a b"]\nmodel = "m"', "one word"),
        ('[models.a]\nmodel = "m"\n[models."A:latest"]\nmodel = "m"', "the same name as 'a'"),
    ],
)
def test_a_mistake_is_named_with_its_file(config, text, cause):
    config.write_text(text)
    with pytest.raises(ForerunError, match=f"models.toml.*{cause}"):
        Catalog()


def test_only_the_default_file_may_be_absent(machine):
    assert Catalog().entries() == []
    with pytest.raises(ForerunError, match=r"cannot read .*other\.toml"):
        Catalog(machine / "other.toml")


def test_a_model_that_is_not_here_is_left_out_for_a_request_and_downloadable_for_a_command(config):
    catalog = Catalog()
    assert [x.name for x in catalog.entries()] == ["pirate"]
    assert catalog.left_out() == ["qwen2.5:7b needs owner/repo:Q8_0; run `forerun pull qwen2.5:7b`"]
    with pytest.raises(UnknownModelError, match="forerun pull"):
        catalog.get("qwen2.5:7b")
    assert catalog.resolve("qwen2.5:7b").source == "owner/repo:Q8_0"


def test_flags_go_over_the_file_which_goes_over_ollamas_layers(config, machine, tiny_gguf):
    params = {"temperature": 0.1, "top_k": 5, "top_p": 0.5}
    put_in_ollama(
        machine / "ollama", "registry.ollama.ai/library/m/latest", model=tiny_gguf, params=params, system="S"
    )
    config.write_text('[models.m]\nmodel = "m"\ntop_k = 6\ntop_p = 0.6\nkeep_alive = 1')
    [entry] = Catalog(overrides=Overrides(sampling={"top_p": 0.7}, keep_alive=0)).entries()
    assert entry.sampling == {"temperature": 0.1, "top_k": 6, "top_p": 0.7}
    assert (entry.name, entry.system, entry.keep_alive) == ("m", "S", 0)


def test_an_edit_shows_at_once_and_a_faulty_one_changes_nothing(config, caplog):
    catalog = Catalog()
    before = catalog.get("pirate")
    config.write_text(config.read_text().replace("0.2", "0.75"))
    after = catalog.get("pirate")
    assert (after.sampling["temperature"], after.digest != before.digest) == (0.75, True)
    config.write_text("[models")
    assert catalog.get("pirate") == catalog.get("pirate") == after
    assert caplog.text.count("not valid TOML") == 1


def test_a_named_model_is_not_removed(config):
    with pytest.raises(ReadOnlyModelError, match=r"models\.toml"):
        Catalog().remove("pirate")
    assert Catalog().find("pirate")
