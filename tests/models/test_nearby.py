import shutil
from dataclasses import replace
from unittest.mock import Mock

import converted
import families
import huggingface_hub
import pytest
from huggingface_hub import constants

from forerun.load.hub import HubError
from forerun.load.side_files import heads_of
from forerun.models import open_checkpoint
from forerun.models.nearby import heads_beside, heads_on_hub, listed_heads

MODEL, MTP = converted.FOLDER / "nemotron_h.gguf", converted.HEADS / "mtp-nemotron_h.gguf"
EAGLE = converted.HEADS / "eagle3-qwen3.gguf"
OTHERS = ["Qwen3.5-9B-Q4_K_M.gguf", "mtp-Qwen3.5-9B-Q8_0.gguf", "Qwen3.5-4B-Base-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("head", "alone", "among_others"),
    [
        ("mtp-Qwen3.5-4B-Q8_0.gguf", True, True),
        ("mtp-qwen3.5-4b.gguf", True, True),
        ("MTP/Qwen3.5-4B-BF16-MTP.gguf", True, True),
        ("MTP/mtp-Qwen3.5-4B-shared-Q8_0.gguf", True, True),
        ("Qwen3.5-4B-DFlash-b16.gguf", True, True),
        ("dspark/Qwen3.5-4B.Q8_0.gguf", True, True),
        ("mtp-Qwen3.5-BF16.gguf", True, False),  # as the converter names it
        ("MTP/Q8_0.gguf", True, False),
        ("mtp-Qwen3.5-27B-Q8_0.gguf", False, False),
        ("mtp-Qwen3.5-4B-Base-Q8_0.gguf", False, False),
        ("mtp-Qwen3-5-4B-Q8_0.gguf", False, False),
        ("Qwen3.5-4B-MTP-Q8_0.gguf", False, False),  # a whole model
        ("mtp-Qwen3.5-4B-00001-of-00002.gguf", False, False),  # with a part missing
    ],
)
def test_a_head_is_named_for_its_model(head, alone, among_others):
    model = "Qwen3.5-4B-UD-Q4_K_XL.gguf"
    files = [model, "Q8_0/Qwen3.5-4B-Q8_0.gguf", "mmproj-F16.gguf", head]
    assert heads_of(model, files) == [head] * alone
    assert heads_of(model, files + OTHERS) == [head] * among_others


def test_the_best_kinds_come_first_each_in_one_type():
    files = [
        f"{kind}-m-{type}.gguf" for kind in ("eagle3", "dflash", "mtp", "dspark") for type in ("F16", "Q8_0")
    ]
    assert heads_of("m.gguf", files) == [f"{x}-m-Q8_0.gguf" for x in ("mtp", "dspark", "dflash", "eagle3")]


def lay(root, **files):
    for source, names in files.items():
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy({"models": MODEL, "mtp": MTP, "eagle": EAGLE}[source], root / name)


@pytest.mark.parametrize("model", ["a-7B-Q4_0.gguf", "Q4_0/a-7B-Q4_0.gguf"])
def test_only_a_models_own_heads_are_found_in_a_folder_of_many(tmp_path, model):
    lay(
        tmp_path,
        models=[model, "a-3B.gguf", "a-7B-assistant.gguf"],
        eagle=["eagle3-a-7B.gguf", "eagle3-a.gguf"],
    )
    lay(tmp_path, mtp=["MTP/mtp-a-7B-Q8_0.gguf", "mtp-a-3B.gguf", "old/mtp-a-7B-Q4_K_M.gguf"])
    found = heads_beside(open_checkpoint(tmp_path / model))
    assert found == [tmp_path / "MTP/mtp-a-7B-Q8_0.gguf", tmp_path / "eagle3-a-7B.gguf"]


def test_a_folders_heads_lie_within_it_or_next_to_it(tmp_path, tiny_folder, monkeypatch):
    model = shutil.copytree(tiny_folder, tmp_path / "a-7B")
    shutil.copytree(tiny_folder, tmp_path / "a-7B-assistant")  # a whole model
    lay(model, mtp=["mtp-F16.gguf"])
    for name in ("a-7B-speculator.eagle3", "a-3B_eagle3", "eagle3"):
        families.write_eagle(tmp_path / name)
    monkeypatch.chdir(model)
    assert heads_beside(open_checkpoint(".")) == [model / "mtp-F16.gguf", tmp_path / "a-7B-speculator.eagle3"]


@pytest.fixture
def listing(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", Mock(side_effect=TimeoutError("stalled")))
    return huggingface_hub.list_repo_files


def test_a_hub_models_head_is_found_in_any_snapshot_and_opens_by_its_name(tmp_path, listing):
    snapshots = tmp_path / "models--owner--a-GGUF" / "snapshots"
    lay(snapshots, models=["old/a-Q4_0.gguf"], mtp=["new/MTP/mtp-a-Q8_0.gguf"])
    target = open_checkpoint("owner/a-GGUF:Q4_0")
    assert heads_beside(target) == [snapshots / "new/MTP/mtp-a-Q8_0.gguf"]
    listing.assert_not_called()
    with pytest.raises(HubError, match="stalled"):
        heads_on_hub(target)

    listing.side_effect = [["README.md", "a-Q4_0.gguf", "MTP/mtp-a-Q8_0.gguf", "MTP/mtp-a-F16.gguf"]]
    [name] = heads_on_hub(target)
    assert name == "owner/a-GGUF:MTP/mtp-a-Q8_0.gguf"
    assert open_checkpoint(name, target, cached_only=True).config["model_type"] == "mtp"


@pytest.fixture(scope="module")
def qwen():
    return open_checkpoint(converted.FOLDER / "qwen3.gguf")


def test_side_files_come_before_listed_heads_which_need_no_answer(qwen, listing):
    target = replace(qwen, name="owner/Qwen3-32B-GGUF:Q4_0", path=qwen.path.with_name("Qwen3-32B-Q4_0.gguf"))
    assert heads_on_hub(target) == ["RedHatAI/Qwen3-32B-speculator.eagle3"]
    listing.side_effect = [["Qwen3-32B-Q4_0.gguf", "dflash-Qwen3-32B.gguf"]]
    assert heads_on_hub(target) == ["owner/Qwen3-32B-GGUF:dflash-Qwen3-32B.gguf", *listed_heads(target)]


@pytest.mark.parametrize(
    ("name", "suits"),
    [
        ("Qwen/Qwen3-4B", True),
        ("Qwen/Qwen3-4B-FP8", True),
        ("bartowski/Qwen_Qwen3-4B-GGUF:Q4_K_M", True),
        ("./qwen3-4b.Q4_K_M-00001-of-00002.gguf", True),
        ("./models--Qwen--Qwen3-4B/snapshots/abc", True),
        ("Qwen/Qwen3-4B-Base", False),
        ("Qwen/Qwen3-4B-Instruct-2507", False),
        ("owner/Tuned-Qwen3-4B", False),
        ("owner/Tuned-GGUF:Qwen3-4B.Q8_0.gguf", False),
        ("./Qwen3.4B.gguf", False),
    ],
)
def test_a_listed_head_is_only_for_the_model_that_it_was_trained_for(
    qwen, name, suits, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if name.startswith("./"):
        lay(tmp_path, models=[name])
    assert listed_heads(replace(qwen, name=name))[:1] == ["deepseek-ai/dspark_qwen3_4b_block7"] * suits


def test_a_model_of_another_family_gets_no_head_for_its_name():
    assert listed_heads(replace(open_checkpoint(MODEL), name="Qwen/Qwen3-4B")) == []
