import fnmatch
import json
import shutil
from unittest.mock import Mock

import families
import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants, errors

from forerun.errors import ForerunError
from forerun.load.hub import HubError
from forerun.load.hub_gguf import RepoListing
from forerun.models import open_checkpoint


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where owner/model goes in an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return tmp_path / "cache" / "models--owner--model" / "snapshots" / ("a" * 40)


@pytest.fixture
def hub(tmp_path, snapshot, monkeypatch):
    remote = tiny.write_folder(tmp_path / "remote", shards=2)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "trainer_state.json", "onnx/config.json"):
        (remote / name).parent.mkdir(exist_ok=True)
        (remote / name).touch()

    def download(name, allow_patterns, revision="main"):
        refs = snapshot.parents[1] / "refs"
        for folder in (snapshot, refs):
            folder.mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text(snapshot.name)
        for file in listing(name):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(remote / file, snapshot / file)
        return str(snapshot)

    def listing(name):
        return [file.relative_to(remote).as_posix() for file in remote.rglob("*") if file.is_file()]

    def stream(path, block_size):
        return (remote / path.removeprefix("owner/model/")).open("rb")

    mock = Mock(side_effect=download)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", Mock(side_effect=stream))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", Mock(side_effect=listing))
    return mock


@pytest.fixture
def shelf(hub, tmp_path):
    """The repository holds GGUF files only."""
    folder, remote = tiny.write_folder(tmp_path / "source"), tmp_path / "remote"
    shutil.rmtree(remote)
    (remote / "BF16").mkdir(parents=True)
    tiny.write_gguf(folder, remote / "BF16" / "m-BF16.gguf", "BF16", parts=2)
    file = tiny.write_gguf(folder, remote / "m.f16.gguf")
    for name in ("m-Q4_K_M", "m-UD-Q4_K_XL", "m-PQ2_0", "mmproj-m-F16", "a-Q8_0", "b-Q8_0", "imatrix"):
        shutil.copy(file, remote / f"{name}.gguf")


def go_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.side_effect = huggingface_hub.list_repo_files.side_effect = errors.OfflineModeIsEnabled("offline")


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


def test_an_architecture_that_we_lack_is_refused_when_only_its_config_has_come(hub, snapshot, tmp_path):
    (tmp_path / "remote" / "config.json").write_text(json.dumps({"model_type": "novel"}))
    for _ in range(2):
        with pytest.raises(
            ForerunError, match="owner/model has the architecture 'novel', which forerun lacks"
        ):
            open_checkpoint("owner/model")
    assert ([file.name for file in snapshot.iterdir()], hub.call_count) == (["config.json"], 1)


def test_a_quantization_in_nvidias_own_file_is_refused_before_the_weights(hub, snapshot, tmp_path):
    stated = {"quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "remote" / "hf_quant_config.json").write_text(json.dumps(stated))
    with pytest.raises(ForerunError, match="quant_algo='NVFP4'"):
        open_checkpoint("owner/model")
    assert not list(snapshot.glob("*.safetensors"))


def test_a_gguf_architecture_that_we_lack_is_refused_from_the_files_first_bytes(hub, shelf, tmp_path):
    tiny.write_gguf(tmp_path / "source", tmp_path / "remote" / "m-Q6_K.gguf", architecture="novel")
    with pytest.raises(ForerunError, match="owner/model:Q6_K has the architecture 'novel'"):
        open_checkpoint("owner/model:Q6_K")
    hub.assert_not_called()


def test_a_gguf_file_whose_first_bytes_are_not_served_is_downloaded(hub, shelf):
    huggingface_hub.HfFileSystem.open.side_effect = OSError("refused")
    assert open_checkpoint("owner/model:F16").format == "gguf"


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


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("b-Q8_0.gguf", ["b-Q8_0.gguf"]),
        ("BF16", ["m-BF16-00001-of-00002.gguf", "m-BF16-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_downloads_one_gguf_model_which_then_loads_offline(
    hub, shelf, snapshot, monkeypatch, tag, files
):
    assert open_checkpoint(f"owner/model:{tag}").format == "gguf"
    assert sorted(file.name for file in snapshot.rglob("*.gguf")) == files
    go_offline(hub, monkeypatch)
    assert open_checkpoint(f"owner/model:{tag}").path.name == files[0]
    with pytest.raises(ForerunError, match="owner/model:PQ2_0 is not in the cache"):
        open_checkpoint("owner/model:PQ2_0")


def test_a_cached_type_needs_no_network_unless_a_part_is_missing(hub, shelf, snapshot):
    open_checkpoint("owner/model:BF16")
    open_checkpoint("owner/model:BF16")
    assert (hub.call_count, huggingface_hub.list_repo_files.call_count) == (1, 1)
    (snapshot / "BF16" / "m-BF16-00002-of-00002.gguf").unlink()
    open_checkpoint("owner/model:BF16")
    assert hub.call_count == 2


@pytest.mark.parametrize("tag", [":Q4_K", ":Q2_0", ":Q8_0"])
def test_a_tag_that_means_no_one_model_lists_those_on_offer(shelf, tag):
    with pytest.raises(
        ForerunError, match=r"BF16, F16, PQ2_0, Q4_K_M, UD-Q4_K_XL, a-Q8_0.gguf, b-Q8_0.gguf$"
    ):
        open_checkpoint(f"owner/model{tag}")


@pytest.fixture
def publish(hub, tmp_path):
    """Replaces the repository's files by GGUF files of these names."""
    folder, remote = tiny.write_folder(tmp_path / "source"), tmp_path / "remote"
    shutil.rmtree(remote)

    def write(*names, parts=1):
        for name in names:
            (remote / name).parent.mkdir(parents=True, exist_ok=True)
            tiny.write_gguf(folder, remote / f"{name}.gguf", parts=parts)

    return write


def downloaded(snapshot):
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.gguf"))


@pytest.mark.parametrize("tag", ["", ":Q4_K_M", ":m-Q4_K_M.gguf"])
@pytest.mark.parametrize("folder", ["", "Q4_K_M/", "m-Q4_K_M/"])
def test_a_type_that_is_there_whole_and_split_is_taken_whole(publish, snapshot, folder, tag):
    publish("m-Q4_K_M")
    publish(f"{folder}m-Q4_K_M", parts=2)
    open_checkpoint(f"owner/model{tag}")
    assert downloaded(snapshot) == ["m-Q4_K_M.gguf"]


def test_naming_a_part_takes_the_split_copy_which_then_serves_the_type(publish, hub, snapshot):
    publish("m-Q8_0")
    publish("m-Q8_0", parts=2)
    open_checkpoint("owner/model:m-Q8_0-00002-of-00002.gguf")
    open_checkpoint("owner/model:Q8_0")
    assert downloaded(snapshot) == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    assert hub.call_count == 1


def test_files_of_one_name_in_two_folders_are_two_models(publish):
    publish("base/m-Q8_0", "chat/m-Q8_0")
    for tag in ("", ":Q8_0"):
        with pytest.raises(ForerunError, match=r"base/m-Q8_0.gguf, chat/m-Q8_0.gguf$"):
            open_checkpoint(f"owner/model{tag}")
    assert open_checkpoint("owner/model:chat/m-Q8_0.gguf").path.parent.name == "chat"


@pytest.mark.parametrize(
    "side",
    [
        *(f"{kind}-m-Q4_K_M" for kind in ("mtp", "dflash", "dspark", "eagle3", "mmproj")),
        *("MTP/m-Q4_K_M-MTP", "MTP/mtp-m-Q4_K_M", "dspark/dspark-m-Q4_K_M", "Q4_K_M/eagle3-m-Q4_K_M"),
        *("m-DFlash-Q4_K_M", "m-dspark-Q4_K_M"),
    ],
)
def test_a_side_file_is_no_model_unless_it_is_named(publish, snapshot, side):
    publish("m-Q8_0", side)
    with pytest.raises(ForerunError, match=r"no GGUF models of the type Q4_K_M; it offers Q8_0$"):
        open_checkpoint("owner/model:Q4_K_M")
    assert open_checkpoint("owner/model").path.name == "m-Q8_0.gguf"
    assert open_checkpoint(f"owner/model:{side}.gguf").path == snapshot / f"{side}.gguf"


@pytest.mark.parametrize("name", ["m-MTP-Q8_0", "m-Q8_0-mtp", "smtp-Q8_0", "m-MTP-GGUF/m-Q8_0"])
def test_a_model_that_is_named_for_its_head_is_a_model(publish, name):
    publish(name, "m-Q4_0")
    assert open_checkpoint("owner/model:Q8_0").path.match(f"{name}.gguf")


def test_a_type_means_the_plain_model_before_one_that_is_named_for_its_head(publish):
    publish("m-MTP-Q8_0", "m-Q8_0")
    assert open_checkpoint("owner/model:Q8_0").path.name == "m-Q8_0.gguf"


def test_no_type_means_the_nearest_to_q4_k_m():
    order = ["Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "UD-Q4_K_XL", "Q4_0", "MXFP4", "IQ4_XS", "Q5_K_M", "Q6_K"]
    order += ["Q8_0", "Q3_K_M", "Q2_K", "PQ2_0", "IQ1_S", "BF16", "F32", "untyped"]
    files = [f"m-{kind}.gguf" for kind in order]
    assert [RepoListing(files[n:]).nearest()[0].name for n in range(len(files))] == files


@pytest.mark.parametrize(
    "beside",
    [
        {},
        {"config.json": {"model_type": "novel"}},
        {"config.json": None},
        {"config.json": None, "tokenizer.json": None},
    ],
    ids=["nothing", "a config that we refuse", "a config", "all but the weights"],
)
def test_a_gguf_repository_with_no_type_gives_one_and_says_so_offline_too(
    publish, hub, snapshot, tmp_path, monkeypatch, caplog, beside
):
    publish("m-Q8_0", "m-Q4_K_M", "m-Q2_K")
    for name, value in beside.items():
        text = json.dumps(value) if value else (tmp_path / "source" / name).read_text("utf-8")
        (tmp_path / "remote" / name).write_text(text, "utf-8")
    assert open_checkpoint("owner/model").format == "gguf"
    assert downloaded(snapshot) == ["m-Q4_K_M.gguf"]
    assert "using owner/model:Q4_K_M; owner/model:TYPE takes any of Q2_K, Q4_K_M, Q8_0" in caplog.text
    open_checkpoint("owner/model:Q8_0")
    go_offline(hub, monkeypatch)
    caplog.clear()
    assert open_checkpoint("owner/model").path.name == "m-Q4_K_M.gguf"
    assert "using owner/model:Q4_K_M" in caplog.text


def test_another_cached_type_stands_in_only_when_offline(publish, hub, snapshot, monkeypatch, caplog):
    publish("m-Q8_0", "m-Q4_K_M")
    open_checkpoint("owner/model:Q8_0")
    assert open_checkpoint("owner/model").path.name == "m-Q4_K_M.gguf"
    (snapshot / "m-Q4_K_M.gguf").unlink()
    go_offline(hub, monkeypatch)
    assert open_checkpoint("owner/model").path.name == "m-Q8_0.gguf"
    assert "using owner/model:Q8_0, the nearest in the cache" in caplog.text


def test_a_repository_with_both_formats_means_its_safetensors(hub, snapshot, tmp_path):
    tiny.write_gguf(tiny.write_folder(tmp_path / "source"), tmp_path / "remote" / "m-Q4_K_M.gguf")
    download, hub.side_effect = hub.side_effect, OSError(28, "No space left on device")
    with pytest.raises(ForerunError, match="cannot download owner/model: "):
        open_checkpoint("owner/model")
    hub.side_effect = download
    open_checkpoint("owner/model:Q4_K_M")
    assert open_checkpoint("owner/model").format != "gguf"


def test_a_repository_with_neither_format_names_what_it_lacks(publish):
    publish("mmproj-F16")
    with pytest.raises(ForerunError, match=r"found no config\.json"):
        open_checkpoint("owner/model")


def test_an_eagle_head_needs_no_tokenizer(hub, tmp_path):
    target = open_checkpoint((tmp_path / "remote").rename(tmp_path / "target"))
    families.write_eagle(tmp_path / "remote")
    with pytest.raises(ForerunError, match="give it as the draft"):
        open_checkpoint("owner/model")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    open_checkpoint("owner/model", target)
    hub.reset_mock()
    assert open_checkpoint("owner/model", target).tokenizer is target.tokenizer
    hub.assert_not_called()


def answered(status):
    return errors.HfHubHTTPError(str(status), response=Mock(headers={}, status_code=status))


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("tag", ["", ":Q4_K_M"])
@pytest.mark.parametrize(
    ("error", "denied"),
    [
        (errors.GatedRepoError("gated", response=Mock(headers={})), True),
        (errors.RepositoryNotFoundError("absent", response=Mock(headers={})), True),
        (answered(403), True),
        (caused(errors.LocalEntryNotFoundError("absent"), answered(404)), True),
        (caused(errors.LocalEntryNotFoundError("absent"), answered(503)), False),
        (answered(429), False),
        (TimeoutError("stalled"), False),
    ],
)
def test_a_refusal_is_told_from_a_fault_of_the_network(hub, shelf, tag, error, denied):
    hub.side_effect = error
    with pytest.raises(HubError) as raised:
        open_checkpoint(f"owner/model{tag}")
    assert raised.value.denied is denied


def open_only_from_the_cache(name, hub):
    asked = (hub, huggingface_hub.list_repo_files, huggingface_hub.HfFileSystem.open)
    with pytest.raises(HubError, match=f"{name} is not in the cache") as raised:
        open_checkpoint(name, cached_only=True)
    assert not raised.value.denied
    assert not any(x.called for x in asked)
    names, calls = open_checkpoint(name).tensors.keys(), [x.call_count for x in asked]
    assert open_checkpoint(name, cached_only=True).tensors.keys() == names
    assert [x.call_count for x in asked] == calls


def test_a_folder_can_be_asked_of_the_cache_alone(hub, tmp_path):
    (tmp_path / "remote" / "tokenizer_config.json").unlink()  # whose absence is otherwise asked about
    open_only_from_the_cache("owner/model", hub)


@pytest.mark.parametrize("tag", ["", ":Q4_K_M", ":Q4_K_XL", ":b-Q8_0.gguf"])
def test_a_gguf_file_can_be_asked_of_the_cache_alone(hub, shelf, tag):
    open_only_from_the_cache(f"owner/model{tag}", hub)
