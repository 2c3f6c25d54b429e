"""Ollama's routes that list, load, pull and delete models, and those that embed."""

import json
import math
import re
import shutil
import threading
from datetime import datetime, timedelta, timezone

import encoders
import numpy as np
import ollama
import pytest
import tiny
from server.ollama_rig import HI, SEEDED, client, post, refusal
from server.rig import THINKING, wait_for

from forerun.errors import ForerunError
from forerun.host.catalog import Catalog
from forerun.host.pull import PullProgress
from forerun.options import Options
from forerun.server.host import Host

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture
def repository(tmp_path, tiny_folder, monkeypatch):
    """The tiny model in a hub cache of its own, as `me/tiny`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder, commit = tmp_path / "hub/models--me--tiny", "0" * 40
    shutil.copytree(tiny_folder, folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(commit)
    return folder


@pytest.fixture
def machine(serve, repository):
    def start(catalog=None, **settings):
        return serve(host=Host(catalog or Catalog(), Options(threads=1, draft="off")), **settings)

    return start


class Downloading(Catalog):
    """Its download stops halfway until the test lets it go on, or it is cancelled."""

    def __init__(self, failure=None):
        super().__init__()
        self.failure, self.go_on, self.cancelled = failure, threading.Event(), threading.Event()

    def pull(self, name, progress, cancelled):
        progress(PullProgress("pulling manifest"))
        progress(PullProgress("pulling abab", DIGEST, 10, 5))
        wait_for(lambda: self.go_on.is_set() or cancelled())
        if cancelled():
            self.cancelled.set()
        if self.failure:
            raise self.failure
        progress(PullProgress("success"))


def test_tags_lists_a_model_under_a_name_with_a_tag_which_every_route_takes(machine, tiny_folder):
    api = client(machine())
    [model] = api.list().models
    assert (model.model, model.size) == ("me/tiny:latest", (tiny_folder / "model.safetensors").stat().st_size)
    assert re.fullmatch("[0-9a-f]{64}", model.digest)
    parameters = sum(x.size for x in tiny.random_tensors(tiny.CONFIG, 0).values())
    assert model.details.parameter_size == f"{round(parameters / 1000)}K"
    assert (model.details.format, model.details.family, model.details.quantization_level) == (
        *("safetensors", "llama", "BF16"),
    )
    assert api.show(model.model).modelinfo["general.parameter_count"] == parameters
    assert api.chat(model.model, HI, options=SEEDED).model == model.model
    assert [x.name for x in api.ps().models] == [model.model]


def test_a_damaged_model_does_not_spoil_the_list(serve_many, tiny_folder, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF")
    server = serve_many({"tiny": tiny_folder, "bad:q4": tmp_path / "bad.gguf"})
    assert [x.model for x in client(server).list().models] == ["tiny:latest", "bad:q4"]
    assert "bad" in refusal(server, "show", model="bad:q4")


def test_show_has_what_continue_reads_and_no_path(serve_many, tiny_folder):
    stated = {"source": tiny_folder, "system": "Be.", "settings": {"context": 512, "chat_template": THINKING}}
    server = serve_many({"tiny": stated | {"sampling": {"stop": ["a b", "\n"], "max_tokens": 9}}})
    reply = server.http.post("/api/show", json={"model": "", "name": "tiny"})  # as `ollama show` does
    shown = reply.json()
    parameters = [line.split(maxsplit=1) for line in shown["parameters"].split("\n")]
    assert [(name, json.loads(value)) for name, value in parameters] == [
        *(("num_ctx", 512), ("stop", "a b"), ("stop", "\n"), ("num_predict", 9))
    ]
    assert (shown["system"], shown["capabilities"]) == ("Be.", ["completion", "tools", "thinking"])
    assert shown["template"].startswith(THINKING)
    assert (".Tools" in shown["template"], ".Suffix" in shown["template"]) == (True, False)
    assert shown["model_info"][shown["model_info"]["general.architecture"] + ".context_length"] == 1024
    assert str(tiny_folder) not in reply.text
    assert not client(server).ps().models


@pytest.mark.parametrize("route", ["chat", "generate"])
def test_an_empty_request_loads_and_with_no_keep_alive_left_unloads(serve_many, tiny_folder, route):
    api = client(serve_many({"tiny": tiny_folder}))
    ask = getattr(api, route)

    def left():
        [model] = api.ps().models
        assert (model.context_length, model.size_vram, model.size > 0) == (1024, 0, True)
        return model.expires_at - datetime.now(timezone.utc)

    assert ask("tiny", keep_alive="2h").done_reason == "load"
    wait_for(lambda: timedelta(hours=1) < left() <= timedelta(hours=2))
    ask("tiny", keep_alive=-1)
    assert left() > timedelta(days=100 * 365)
    assert ask("tiny", keep_alive="0s").done_reason == "unload"
    wait_for(lambda: not api.ps().models)


def test_unloading_loads_nothing(serve_many, tmp_path):
    server = serve_many({"tiny": tmp_path / "nothing"})
    assert post(server, "generate", prompt="", keep_alive=0).json()["done_reason"] == "unload"


def test_an_answer_with_no_keep_alive_left_unloads_after_it(serve_many, tiny_folder):
    api = client(serve_many({"tiny": tiny_folder}))
    assert api.generate("tiny", "Hi", keep_alive=0, options=SEEDED).load_duration > 1000
    wait_for(lambda: not api.ps().models)


@pytest.mark.parametrize("route", ["chat", "generate", "embed", "embeddings", "show", "delete"])
def test_an_unknown_name_or_a_path_is_a_404(machine, tiny_folder, route):
    api = client(machine())
    for name in ("llama3.2", str(tiny_folder)):
        with pytest.raises(ollama.ResponseError) as caught:
            getattr(api, route)(name)
        assert caught.value.status_code == 404


def test_the_version_is_numbers_that_open_webui_can_compare(server):
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 12, 0)
    assert server.http.head("/").status_code == 200  # how Ollama's command line finds a server


def test_a_pull_streams_its_progress_or_answers_once(machine):
    catalog = Downloading()
    api = client(machine(catalog))
    steps = api.pull("me/other", stream=True)
    assert next(steps).model_dump(exclude_none=True) == {"status": "pulling manifest"}
    assert dict(next(steps)) == {"status": "pulling abab", "digest": DIGEST, "total": 10, "completed": 5}
    catalog.go_on.set()
    assert [x.status for x in steps] == ["success"] == [api.pull("me/other").status]


def test_a_hang_up_cancels_a_pull(machine):
    catalog = Downloading()
    steps = client(machine(catalog)).pull("me/other", stream=True)
    next(steps)
    steps.close()
    assert catalog.cancelled.wait(120)


def test_a_pull_that_fails_says_why(machine):
    catalog = Downloading(ForerunError("the disk is full"))
    catalog.go_on.set()
    with pytest.raises(ollama.ResponseError, match="the disk is full"):
        list(client(machine(catalog)).pull("me/other", stream=True))
    assert "Hugging Face" in refusal(machine(), "pull", model="llama3.2", stream=True)


def test_delete_removes_a_model_from_memory_and_disk(machine, repository):
    api = client(machine())
    api.generate("me/tiny")
    assert api.delete("me/tiny:latest").status == "success"
    assert (api.list().models, repository.exists()) == ([], False)
    wait_for(lambda: not api.ps().models)


def test_delete_clears_a_pull_that_broke_off(machine, repository):
    [weights] = repository.glob("snapshots/*/model.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    weights.with_suffix(".safetensors.index.json").write_text(json.dumps(index))
    shard = weights.rename(weights.with_name("one.safetensors"))
    assert client(machine()).delete("me/tiny").status == "success"
    assert not shard.exists()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": "Bearer wrong"}, 401),
        ({"authorization": "Bearer k", "origin": "https://page.example"}, 403),
        ({"authorization": "Bearer k", "host": "rebound.example"}, 403),
    ],
)
def test_routes_that_change_the_disk_obey_the_guard(machine, repository, headers, status):
    catalog = Downloading(AssertionError("it ran"))
    catalog.go_on.set()
    server = machine(catalog, api_key="k")
    for method, path in (("POST", "/api/pull"), ("DELETE", "/api/delete")):
        reply = server.http.request(method, path, content='{"model": "me/tiny"}', headers=headers)
        assert (reply.status_code, type(reply.json()["error"])) == (status, str)
    assert repository.exists()
    assert client(server, authorization="Bearer k").delete("me/tiny").status == "success"


@pytest.mark.parametrize(
    ("route", "advice"),
    [
        ("create", "models.toml"),
        ("copy", "models.toml"),
        (f"blobs/{DIGEST}", "models.toml"),
        ("push", "hf upload"),
    ],
)
def test_a_route_that_we_lack_says_what_to_use(server, route, advice):
    assert advice in refusal(server, route)


def test_any_other_path_under_api_has_ollamas_errors(server):
    assert "there is no POST" in refusal(server, "signout", 404)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its vectors are not of length 1."""
    folder = encoders.write("bert", tmp_path_factory.mktemp("bert"), max_position_embeddings=64)
    encoders.declare(folder, {"pooling_mode_mean_tokens": True})
    return folder


def test_embeddings_are_the_means_of_transformers_states(serve_many, embedder):
    import transformers

    texts = ["hello", "the cat", "the cat in the rain " * 40]
    model = transformers.AutoModel.from_pretrained(embedder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder)
    inputs = [tokenizer(text, truncation=True, max_length=64, return_tensors="pt") for text in texts]
    expected = np.stack([model(**x).last_hidden_state[0].mean(0).numpy() for x in inputs])

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    api = client(serve_many({"e": embedder}))
    reply = api.embed("e", texts)
    np.testing.assert_allclose(reply.embeddings, unit(expected), atol=0.01)
    assert reply.prompt_eval_count == 3 + 4 + 64
    assert api.embed("e", "hello").embeddings == reply.embeddings[:1]
    np.testing.assert_allclose(
        api.embed("e", texts, dimensions=8).embeddings, unit(expected[:, :8]), atol=0.02
    )
    older = api.embeddings("e", "hello").embedding
    np.testing.assert_allclose(older, expected[0], atol=0.05)
    assert not math.isclose(np.linalg.norm(older), 1, rel_tol=0.1)
    assert api.show("e").capabilities == ["embedding"]


def test_a_text_is_cut_to_the_context_or_num_ctx_unless_that_is_ruled_out(serve_many, embedder):
    server = serve_many({"tiny": embedder})
    api, short = client(server), {"num_ctx": 4}
    assert (
        api.embed("tiny", "the cat in the", options=short).embeddings
        == api.embed("tiny", "the cat").embeddings
    )
    for route, body in (
        ("embed", {"input": "cat " * 100, "truncate": False}),
        ("embed", {"input": "the cat in the", "truncate": False, "options": short}),
        ("embeddings", {"prompt": "cat " * 100}),
    ):
        assert refusal(server, route, **body).startswith("the input length exceeds the context length")


def test_nothing_to_embed_only_loads_and_a_model_of_the_other_kind_is_refused(
    serve_many, embedder, tiny_folder
):
    server = serve_many({"e": embedder, "tiny": tiny_folder})
    api = client(server)
    assert (api.embed("e").embeddings, api.embed("e", []).embeddings, api.embeddings("e").embedding) == (
        [],
        [],
        [],
    )
    assert post(server, "embed", model="", name="e", input="hello").json()["prompt_eval_count"] == 3
    assert "embed" in refusal(server, "embed", input="hello")
    assert "embed" in refusal(server, "chat", model="e", messages=HI)
    assert "input" in refusal(server, "embed", model="e", input=[1, 2])
