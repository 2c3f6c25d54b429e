import fnmatch
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants, errors

from forerun.errors import ForerunError
from forerun.load import open_checkpoint


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where owner/model goes in an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return tmp_path / "cache" / "models--owner--model" / "snapshots" / ("a" * 40)


@pytest.fixture
def hub(tmp_path, snapshot, monkeypatch):
    remote = tiny.write_folder(tmp_path / "remote", shards=2)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "trainer_state.json"):
        (remote / name).touch()

    def download(name, allow_patterns, revision="main"):
        refs = snapshot.parents[1] / "refs"
        for folder in (snapshot, refs):
            folder.mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text(snapshot.name)
        for file in remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    mock = Mock(side_effect=download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock)
    return mock


def test_only_the_files_needed_are_downloaded(hub, snapshot):
    assert open_checkpoint("owner/model").name == "owner/model"
    assert {file.name for file in snapshot.iterdir()} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    }


def test_a_complete_snapshot_needs_no_network(hub):
    open_checkpoint("owner/model")
    hub.reset_mock()
    open_checkpoint("owner/model")
    hub.assert_not_called()


def test_an_interrupted_download_goes_on(hub, snapshot):
    names = open_checkpoint("owner/model").tensors.keys()
    (snapshot / "model-00002-of-00002.safetensors").unlink()
    assert open_checkpoint("owner/model").tensors.keys() == names


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.GatedRepoError("401", response=Mock(headers={})), "is gated"),
        (errors.RepositoryNotFoundError("404", response=Mock(headers={})), "nor a model on the hub"),
        (errors.LocalEntryNotFoundError("no\nroute"), "not in the cache.*no route"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_names_its_cause(hub, error, cause):
    hub.side_effect = error
    with pytest.raises(ForerunError, match=f"owner/model.*{cause}"):
        open_checkpoint("owner/model")


def test_offline_mode_is_named_when_the_cache_lacks_the_model(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.side_effect = errors.LocalEntryNotFoundError("offline")
    with pytest.raises(ForerunError, match="HF_HUB_OFFLINE is set"):
        open_checkpoint("owner/model")


@pytest.mark.parametrize("name", ["./absent", "models/absent.gguf", "a/b/c", "~/absent-model", "nul\0"])
def test_a_missing_path_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(ForerunError, match="no such file"):
        open_checkpoint(name)
    hub.assert_not_called()
