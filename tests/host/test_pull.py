"""The hub's real client, against a hub on loopback."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from huggingface_hub import constants, file_download, hf_api
from stores import MockHub, files_of, put_in_cache
from vision import CONVERTED, seeing_folder

from forerun import ForerunError
from forerun.host.catalog import Catalog
from forerun.host.details import details
from forerun.host.entry import UnknownModelError
from forerun.load.hub_cache import blob_lock
from forerun.load.hub_download import PullCancelledError
from forerun.models import open_checkpoint, record_vision

CHUNK = 4096
NAME = "owner/quants:Q8_0"


@pytest.fixture
def hub(machine, tiny_folder, tiny_gguf, monkeypatch):
    hub = MockHub()
    hub.weights = tiny_gguf.read_bytes()
    hub.repositories["owner/quants"] = {"m-Q8_0.gguf": hub.weights, "m-Q2_K.gguf": hub.weights + b"\0"}
    hub.repositories["owner/model"] = files_of(tiny.write_folder(machine / "remote", shards=2))
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(
        file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
    )  # an old client's
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    assert file_download.hf_hub_url("a/b", "c").startswith(hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", CHUNK)
    monkeypatch.setattr(file_download, "time", type("Hurried", (), {"sleep": bool}))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setattr("forerun.load.hub._remote_architecture", lambda name, file: None)
    yield hub
    hub.shutdown()
    hub.server_close()


def pull(name=NAME, until=float("inf")):
    """The entry, and the progress that was told. It is cancelled once `until` bytes have come."""
    steps = []
    return Catalog().pull(name, steps.append, lambda: (steps[-1].completed or 0) >= until), steps


def stored(entry):
    with open(entry.source, "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    "name", [NAME, "hf.co/owner/quants:q8_0", "owner/quants", "hf.co/owner/quants:latest"]
)
def test_a_gguf_model_is_pulled_with_its_progress(hub, name):
    entry, steps = pull(name)
    assert (entry.name, stored(entry), Catalog().entries()) == (NAME, hub.weights, [entry])
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert [x.completed for x in steps[1:-1]] == [*range(0, len(hub.weights), CHUNK), len(hub.weights)]
    assert {x.total for x in steps[1:-1]} == {len(hub.weights)}
    assert pull(name)[0] == entry
    assert hub.starts == [0]


def test_a_checkpoint_is_pulled_and_then_needs_no_hub(hub):
    entry, steps = pull("owner/model")
    assert len({x.digest for x in steps if x.digest}) == len(hub.starts) == 2
    assert entry.name == "owner/model"
    assert open_checkpoint("owner/model", cached_only=True).format == "safetensors"


def test_a_connection_that_drops_is_taken_up_where_it_was(hub):
    hub.cuts = [2 * CHUNK, 3 * CHUNK]
    assert stored(pull()[0]) == hub.weights
    assert hub.starts == [0, 2 * CHUNK, 5 * CHUNK]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_pull_that_failed_is_not_listed_and_the_next_goes_on(hub, ranges):
    hub.cuts = [3 * CHUNK, None]
    with pytest.raises(ForerunError, match=r"broke off \(.*500.*pull again"):
        pull()
    assert Catalog().entries() == []
    hub.ranges = ranges
    entry, steps = pull()
    assert (steps[1].completed, hub.starts[-1], stored(entry)) == (3 * CHUNK, 3 * CHUNK * ranges, hub.weights)


@pytest.mark.parametrize("name", [NAME, "owner/model"])
def test_a_cancelled_pull_stops_and_can_be_gone_on_with_or_removed(hub, machine, name):
    for chunks in (2, 4):
        with pytest.raises(PullCancelledError):
            pull(name, until=chunks * CHUNK)
    assert (hub.starts, Catalog().entries()) == ([0, 2 * CHUNK], [])
    Catalog().remove(name)
    assert list(machine.glob("hub/models*")) == []


@pytest.mark.parametrize("name", [NAME, "owner/quants", "owner/model"])
def test_a_second_pull_takes_the_files_that_have_changed_on_the_hub(hub, name):
    old, files = pull(name)[0], hub.repositories[name.partition(":")[0]]
    hub.commit, hub.starts = "d" * 40, []
    assert (pull(name)[0].digest, hub.starts) == (old.digest, [])
    changed = max(x for x in files if x.endswith((".safetensors", "Q8_0.gguf")))
    hub.commit, hub.cuts, files[changed] = "e" * 40, [None], files[changed][:-1] + b"!"
    with pytest.raises(ForerunError, match="broke off"):
        pull(name)
    assert Catalog().get(name).digest == old.digest
    new = pull(name)[0]
    assert (Catalog().entries(), hub.starts) == ([new], [0, 0])
    folder = Path(new.source) if name == "owner/model" else Path(new.source).parent
    assert (folder / changed).read_bytes() == files[changed]


def test_a_pull_with_no_hub_keeps_what_is_here_and_says_so(hub, caplog):
    old = pull()[0]
    hub.repositories.clear()
    assert pull()[0] == old
    assert f"did not say whether it has a newer {NAME}" in caplog.text


def test_removing_an_unfinished_pull_touches_no_other_and_none_that_runs(hub, machine):
    whole = pull("owner/quants:Q2_K")[0]
    with pytest.raises(PullCancelledError):
        pull(until=CHUNK)
    [partial] = machine.glob("hub/*/blobs/*.incomplete")
    with pytest.raises(UnknownModelError):
        Catalog().remove("owner/quants:Q5_0")
    with blob_lock(partial), pytest.raises(ForerunError, match="is being downloaded"):
        Catalog().remove(NAME)
    assert partial.exists()
    assert Catalog().remove("owner/quants") == "the unfinished download of owner/quants"
    assert (partial.exists(), Catalog().entries()) == (False, [whole])


def test_a_damaged_download_is_thrown_away(hub):
    hub.tampered = True
    with pytest.raises(ForerunError, match="arrived damaged"):
        pull()
    hub.tampered = False
    assert (stored(pull()[0]), hub.starts) == (hub.weights, [0, 0])


def test_two_pulls_at_once_download_once(hub):
    with ThreadPoolExecutor(2) as threads:
        pulled = [stored(entry) for entry, _ in threads.map(pull, [NAME] * 2)]
    assert (pulled, hub.starts) == ([hub.weights] * 2, [0])


def test_a_model_that_the_disk_cannot_hold_is_not_begun(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ForerunError, match="2 kB are free"):
        pull()
    assert hub.starts == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(
            (x, "not from Ollama's registry")
            for x in ("llama3.2", "llama3.2:1b", "/etc", "../a/b", "a.io/b/c")
        ),
        ("owner/absent", "nor a model on the hub"),
        ("owner/quants:Q5_0", "it offers Q2_K, Q8_0"),
        ("owner/novel", "architecture 'novel'"),
    ],
)
def test_what_cannot_be_pulled_is_refused_with_what_to_do(hub, name, cause):
    hub.repositories["owner/novel"] = {"config.json": b'{"model_type": "novel"}', "model.safetensors": b"1"}
    with pytest.raises(ForerunError, match=cause):
        pull(name)
    assert hub.starts == []


def test_a_name_of_the_toml_file_pulls_its_model(hub, machine):
    (machine / "home" / "models.toml").write_text(f'[models.mine]\nmodel = "{NAME}"')
    entry, _ = pull("mine")
    assert (entry.name, stored(entry)) == ("mine", hub.weights)


def test_the_command_goes_on_after_it_was_killed(hub, machine):
    chunk = 10 << 20  # the client's own
    data = hub.weights + np.random.default_rng(0).bytes(chunk)
    hub.repositories["owner/quants"] = {"m-Q8_0.gguf": data}
    hub.cuts, hub.stall = [chunk + 1] * 2, threading.Event()  # one request may only read its architecture
    command = [sys.executable, "-m", "forerun", "pull", NAME]
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(machine / "hub"), "HF_HUB_OFFLINE": "0"}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and sum(x.stat().st_size for x in machine.glob("hub/*/blobs/*")) < chunk:
            time.sleep(0.01)
        first.kill()
    hub.cuts.clear()
    hub.stall.set()
    second = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"m-Q8_0.gguf: 100% of 10.6 MB\n{NAME} is ready" in second.stderr
    assert (hub.starts[-1], stored(Catalog().get(NAME))) == (chunk, data)


@pytest.fixture
def seeing(hub):
    model, mmproj = ((CONVERTED / f"{name}.gguf").read_bytes() for name in ("idefics3", "mmproj-idefics3"))
    hub.repositories["owner/seeing"] = {
        "m-F16.gguf": model,
        "mmproj-F16.gguf": mmproj,
        "mmproj-F32.gguf": b"",
    }
    return "owner/seeing:F16"


def test_a_pull_brings_one_mmproj_file_which_goes_with_the_last_model(hub, seeing, machine):
    entry, steps = pull(seeing)
    assert {x.file for x in steps} == {None, "m-F16.gguf", "mmproj-F16.gguf"}
    assert details(entry).capabilities == ("completion", "vision")
    Catalog().remove(seeing)
    assert list(machine.glob("hub/models*")) == []


def test_a_hub_name_fetches_its_mmproj_file_for_the_first_picture_only(hub, seeing):
    checkpoint = open_checkpoint(seeing)
    assert (hub.starts, details(Catalog().get(seeing)).capabilities) == ([0], ("completion",))
    files = hub.repositories.pop("owner/seeing")
    with pytest.raises(ForerunError, match=r"reads no pictures: .* none could be fetched"):
        record_vision(checkpoint)
    hub.repositories["owner/seeing"] = files
    assert record_vision(checkpoint).identity == record_vision(checkpoint).identity
    assert (hub.starts, details(Catalog().get(seeing)).capabilities) == ([0, 0], ("completion", "vision"))


def test_a_checkpoint_that_was_cached_without_its_processor_fetches_it(hub, machine):
    files = hub.repositories["owner/seeing"] = files_of(seeing_folder(machine / "seeing"))
    put_in_cache(machine / "hub", "owner/seeing", {x: files[x] for x in files if "processor" not in x})
    assert record_vision(open_checkpoint("owner/seeing")).layout(60, 40).rows == 20
    assert hub.starts == []


def test_where_links_are_not_allowed_a_model_is_stored_once_and_pulled_once(hub, machine, monkeypatch):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda cache_dir=None: False)
    entry, _ = pull()
    assert pull()[0] == entry
    assert hub.starts == [0]
    copies = [x for x in machine.rglob("*") if x.is_file() and x.read_bytes() == hub.weights]
    assert list(map(str, copies)) == [entry.source]
