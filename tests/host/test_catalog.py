import json
import shutil
from pathlib import Path

import pytest
import tiny
from huggingface_hub import scan_cache_dir
from stores import files_of, put_in_cache, put_in_ollama
from vision import CONVERTED, drawn, seeing_folder

from forerun import ForerunError, SamplingParams
from forerun.chat import Chat
from forerun.host import ollama_store
from forerun.host.catalog import Catalog
from forerun.host.details import details
from forerun.host.entry import ModelEntry, Overrides, ReadOnlyModelError, UnknownModelError
from forerun.host.files import entry_at
from forerun.host.loader import BudgetLoader
from forerun.options import Options

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def gguf(tiny_folder, tmp_path):
    def write(**changes):
        return tiny.write_gguf(tiny_folder, tmp_path / "made.gguf", **changes)

    return write


@pytest.fixture
def cached(machine, tiny_folder, tiny_gguf):
    """A repository with a checkpoint, two whole GGUF models and a split one."""
    (machine / "split").mkdir()
    tiny.write_gguf(tiny_folder, machine / "split" / "m-BF16.gguf", "BF16", parts=2)
    data = tiny_gguf.read_bytes()
    files = {"m-Q8_0.gguf": data, "m-UD-Q4_K_XL.gguf": data + b"\0", "mmproj-F16.gguf": data + b"\1"}
    return put_in_cache(
        machine / "hub", "Owner/Repo", files | files_of(tiny_folder) | files_of(machine / "split")
    )


def names():
    return sorted(entry.name for entry in Catalog().entries())


def test_the_hubs_cache_lists_a_checkpoint_and_each_gguf_model(cached):
    assert names() == ["Owner/Repo", "Owner/Repo:BF16", "Owner/Repo:Q8_0", "Owner/Repo:UD-Q4_K_XL"]
    split = Catalog().get("Owner/Repo:BF16")
    assert split.source == str(cached / "m-BF16-00001-of-00002.gguf")
    assert split.size == sum(len(x.read_bytes()) for x in cached.glob("m-BF16*"))
    assert len({bytes.fromhex(x.digest) for x in Catalog().entries() if len(x.digest) == 64}) == 4


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("owner/repo:latest", "Owner/Repo"),
        ("OWNER/repo:q8_0", "Owner/Repo:Q8_0"),
        ("hf.co/Owner/Repo:Q8_0", "Owner/Repo:Q8_0"),
        ("https://huggingface.co/Owner/Repo:Q4_K_XL", "Owner/Repo:UD-Q4_K_XL"),
        ("Owner/Repo:m-Q8_0.gguf", "Owner/Repo:Q8_0"),
    ],
)
def test_a_hub_model_is_found_by_each_spelling(cached, asked, found):
    assert Catalog().get(asked).name == found


def test_a_name_is_never_a_path(cached, tiny_gguf, machine, monkeypatch):
    monkeypatch.chdir(tiny_gguf.parent)
    put_in_ollama(machine / "ollama", f"{LIBRARY}/m/latest", model=tiny_gguf)
    paths = (
        tiny_gguf,
        tiny_gguf.name,
        cached,
        "Owner--Repo",
        "Owner/Repo/../Repo",
        "../library/m",
        "*",
        "Owner/*",
    )
    others = (
        "",
        ":",
        "a\0b",
        "\ud800",
        "x" * 5000,
        "Owner/Repo:mmproj-F16.gguf",
        "Owner/Repo:../m-Q8_0.gguf",
    )
    assert [name for name in (*map(str, paths), *others) if Catalog().find(name)] == []
    assert Catalog().resolve(tiny_gguf.name).source == tiny_gguf.name


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "m-BF16-00002-of-00002.gguf"])
def test_a_model_that_lacks_a_file_is_not_listed(cached, file):
    before = names()
    (cached / file).resolve().unlink()
    assert set(before) - set(names()) == {"Owner/Repo:BF16" if file.endswith("gguf") else "Owner/Repo"}


def test_what_forerun_cannot_run_is_not_listed_and_a_request_hears_why(machine, tiny_folder, gguf):
    put_in_cache(
        machine / "hub", "a/novel", files_of(tiny_folder) | {"config.json": b'{"model_type": "novel"}'}
    )
    put_in_cache(machine / "hub", "a/broken", {"config.json": b"{", "m-Q8_0.gguf": b"<html>"})
    put_in_cache(machine / "hub", "a/peft", {"adapter_config.json": b"{}", "adapter_model.safetensors": b""})
    put_in_cache(
        machine / "hub", "a/lora", {"F16.gguf": gguf(metadata={"general.type": "adapter"}).read_bytes()}
    )
    put_in_ollama(machine / "ollama", f"{LIBRARY}/novel/1b", model=gguf(architecture="novel"))
    assert names() == []
    for name in ("a/novel", "novel:1b"):
        with pytest.raises(UnknownModelError, match="the architecture 'novel'"):
            Catalog().get(name)


def test_a_model_that_another_process_brings_or_takes_shows_at_once(machine, tiny_folder):
    catalog = Catalog()
    assert catalog.find("a/b") is None
    folder = put_in_cache(machine / "hub", "a/b", files_of(tiny_folder))
    assert catalog.get("a/b").source == str(folder)
    put_in_cache(machine / "hub", "a/b", {"config.json": (folder / "config.json").read_bytes()}, "d" * 40)
    assert catalog.get("a/b").source == str(folder)  # until the newer one is whole
    shutil.rmtree(folder.parents[1])
    assert catalog.entries() == []


def test_removing_one_model_frees_its_bytes_and_leaves_the_repositorys_others(cached, machine):
    for name in ("owner/repo:BF16", "Owner/Repo", "Owner/Repo:Q8_0"):
        before, size, gone = names(), scan_cache_dir(machine / "hub").size_on_disk, Catalog().get(name)
        Catalog().remove(name)
        assert set(before) - set(names()) == {gone.name}
        assert sum(x.stat().st_size for x in machine.glob("hub/*/blobs/*")) <= size - gone.size
    assert (cached / "mmproj-F16.gguf").exists()
    Catalog().remove("Owner/Repo")  # which now can mean only one
    assert list(machine.glob("hub/models*")) == []


def test_a_blob_that_two_files_share_outlives_one_of_them(machine, tiny_gguf):
    put_in_cache(
        machine / "hub", "a/b", dict.fromkeys(["m-Q8_0.gguf", "m-Q4_0.gguf"], tiny_gguf.read_bytes())
    )
    with pytest.raises(ForerunError, match="name one of its models, as in a/b:TYPE: Q4_0, Q8_0"):
        Catalog().remove("a/b")
    Catalog().remove("a/b:Q4_0")
    assert names() == ["a/b:Q8_0"]


@pytest.mark.parametrize("config", [b'{"model_type": "novel"}', b'{"model_type": "llama"}'])
def test_another_programs_model_is_not_removed_nor_its_download(machine, config):
    folder = put_in_cache(machine / "hub", "a/b", {"config.json": config, "model.safetensors": b"1"})
    (folder.parents[1] / "blobs" / "0123.incomplete").write_bytes(b"2")
    before = files_of(machine / "hub")
    with pytest.raises(UnknownModelError):
        Catalog().remove("a/b")
    assert files_of(machine / "hub") == before


@pytest.mark.parametrize("other", ["onnx/model.onnx", "pytorch_model.bin", "vae/model.safetensors", "ckpt"])
def test_removing_a_checkpoint_leaves_what_other_programs_read(machine, tiny_folder, other):
    files = files_of(tiny_folder) | {other: b"1"}
    folder = put_in_cache(machine / "hub", "a/b", files)
    assert Catalog().remove("A/B") == "a/b"
    del files["model.safetensors"]
    assert (files_of(folder), names()) == (files, [])


def test_another_branch_is_neither_served_nor_removed(machine, tiny_folder):
    files = files_of(tiny_folder)
    branch = put_in_cache(machine / "hub", "a/b", files, "d" * 40)
    (branch.parents[1] / "refs" / "main").rename(branch.parents[1] / "refs" / "step1000")
    assert names() == []
    put_in_cache(machine / "hub", "a/b", files)
    Catalog().remove("a/b")
    assert (files_of(branch), names()) == (files, [])


def test_models_that_differ_only_in_their_folder_are_removed_apart(machine, tiny_gguf):
    data = tiny_gguf.read_bytes()
    put_in_cache(machine / "hub", "a/b", {"Q4_0/m.gguf": data, "Q8_0/m.gguf": data + b"\0"})
    Catalog().remove("a/b:Q4_0")
    assert names() == ["a/b:Q8_0"]


def test_a_users_own_files_are_not_removed_through_the_cache(machine, tiny_folder):
    files, own = files_of(tiny_folder), shutil.copytree(tiny_folder, machine / "own")
    folder = put_in_cache(machine / "hub", "a/b", files)
    (folder / "notes.md").write_text("mine")
    Catalog().remove("a/b")
    assert (folder / "notes.md").read_text() == "mine"
    shutil.rmtree(folder)
    folder.symlink_to(own)
    with pytest.raises(ForerunError, match="deletes only in the hub's cache"):
        Catalog().remove("a/b")
    assert files_of(own) == files


def test_a_repository_that_was_moved_to_another_disk_gives_up_its_weights(machine, tiny_gguf):
    repository = put_in_cache(machine / "hub", "a/b", {"m-Q8_0.gguf": tiny_gguf.read_bytes()}).parents[1]
    repository.symlink_to(repository.rename(machine / "disk"))
    Catalog().remove("a/b:Q8_0")
    assert list(machine.glob("disk/blobs/*")) == []


@pytest.mark.parametrize(
    ("place", "listed", "spellings"),
    [
        (
            f"{LIBRARY}/llama3.2/latest",
            "llama3.2:latest",
            ["Llama3.2", "library/llama3.2", f"{LIBRARY}/llama3.2"],
        ),
        (f"{LIBRARY}/qwen3/0.6b", "qwen3:0.6b", ["QWEN3:0.6B"]),
        ("registry.ollama.ai/Me/mine/latest", "Me/mine:latest", ["me/mine"]),
        ("hf.co/o/r-GGUF/Q8_0", "hf.co/o/r-GGUF:Q8_0", ["huggingface.co/o/r-gguf:q8_0"]),
        ("example.com:5000/team/m/v1", "example.com:5000/team/m:v1", []),
    ],
)
def test_ollamas_models_go_by_its_names(machine, tiny_gguf, place, listed, spellings):
    blobs = put_in_ollama(machine / "ollama", place, model=tiny_gguf)
    assert names() == [listed]
    for name in (listed, *spellings):
        assert Catalog().get(name).source == Catalog().resolve(name).source == str(blobs["model"])


def test_a_model_that_sees_says_so_and_ollamas_gets_its_projector(machine, tiny_gguf):
    files = {"model": CONVERTED / "gemma3.gguf", "projector": CONVERTED / "mmproj-gemma3.gguf"}
    blobs = put_in_ollama(machine / "ollama", f"{LIBRARY}/seeing/latest", **files)
    put_in_ollama(machine / "ollama", f"{LIBRARY}/blind/latest", model=files["model"])
    put_in_cache(machine / "hub", "a/b", files_of(seeing_folder(machine / "seeing")))
    assert Catalog().get("seeing").settings == {"mmproj": str(blobs["projector"])}
    seeing = {x.name for x in Catalog().entries() if "vision" in details(x).capabilities}
    assert seeing == {"seeing:latest", "a/b"}


def test_a_models_share_of_memory_holds_its_tower_if_that_can_run(machine):
    folder, loader = seeing_folder(machine / "seeing"), BudgetLoader(Options(memory="4GB", draft="off"))
    with_tower = loader.measure(entry_at(folder))
    (folder / "preprocessor_config.json").write_text("{")
    kept_rows = 2048 * 64 * 4
    assert kept_rows < with_tower - loader.measure(entry_at(folder)) < 4 * kept_rows


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_shared_budget_gives_a_model_that_sees_one_context_before_and_after_a_picture(machine, family):
    folder = seeing_folder(machine / "seeing", family, max_position_embeddings=1 << 20)
    loader, contexts = BudgetLoader(Options(memory="300MB", draft="off", threads=1)), []
    for sees in (True, False):
        entry = entry_at(folder)
        with loader.load(entry, loader.measure(entry)).model as engine:
            assert engine.short_of_memory
            contexts.append(engine.context)
            if sees:
                asked = Chat(engine).ask([{"role": "user", "content": [drawn(1), "So?"]}], None, None, {})
                engine.generate(asked.request[0], SamplingParams(max_tokens=1))
                contexts.append(engine.context)
        (folder / "preprocessor_config.json").write_text("{")
    assert contexts == contexts[:1] * 3


def test_an_unknown_name_is_told_what_to_do(machine, tiny_gguf):
    put_in_ollama(machine / "ollama", f"{LIBRARY}/qwen3/0.6b", model=tiny_gguf)
    with pytest.raises(UnknownModelError, match=r"did you mean 'qwen3:0\.6b'"):
        Catalog().get("qwen3")
    with pytest.raises(UnknownModelError, match="forerun list"):
        Catalog().get("gpt-4o")
    with pytest.raises(ForerunError, match="not from Ollama's registry"):
        Catalog().resolve("qwen3:8b")


def test_a_store_is_found_in_the_home_folder(machine, tiny_gguf, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(machine))
    monkeypatch.setattr(ollama_store, "_STORES", ollama_store._STORES[:1])
    put_in_ollama(machine / ".ollama" / "models", f"{LIBRARY}/m/latest", model=tiny_gguf)
    assert names() == ["m:latest"]


def test_ollamas_layers_are_followed(machine, tiny_gguf):
    params = {"num_ctx": 9000, "num_predict": 7, "repeat_penalty": 1.1, "stop": ["a"], "seed": -1}
    params |= {"num_gpu": 9, "tfs_z": 0.5, "top_p": 7}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    blobs = put_in_ollama(
        machine / "ollama",
        f"{LIBRARY}/m/latest",
        model=tiny_gguf,
        system="Be brief.",
        params=params,
        messages=turns,
        adapter="GGUF",
        template="{{ .System }} {{ .Prompt }}",
    )
    entry = Catalog().get("m")
    assert (entry.system, list(entry.messages)) == ("Be brief.", turns)
    assert entry.settings == {"context": 1024, "gpu_layers": 9, "lora": str(blobs["adapter"])}
    assert entry.sampling == {"max_tokens": 7, "repeat_penalty": 1.1, "repeat_last_n": 64, "stop": ["a"]}
    assert entry.notes == tuple(
        f"m:latest sets {x}, which forerun does not follow" for x in ("tfs_z", "top_p")
    )


def test_a_go_template_that_cannot_be_followed_is_said_to_be_of_no_use(machine, gguf):
    bare = gguf(metadata={"tokenizer.chat_template": None})
    put_in_ollama(machine / "ollama", f"{LIBRARY}/chat/latest", model=bare, template='{{ template "x" }}')
    put_in_ollama(machine / "ollama", f"{LIBRARY}/base/latest", model=bare, template="{{ .Prompt }}")
    [note] = Catalog().get("chat").notes
    assert "Go syntax" in note
    assert Catalog().get("base").notes == ()
    assert Catalog(overrides=Overrides({"chat_template": "chatml"})).get("chat").notes == ()


def test_one_faulty_manifest_hides_no_other_model(machine, tiny_gguf, gguf):
    store = machine / "ollama"
    put_in_ollama(store, f"{LIBRARY}/good/latest", model=tiny_gguf)
    put_in_ollama(store, f"{LIBRARY}/cloud/latest")
    put_in_ollama(store, f"{LIBRARY}/cut/latest", model=gguf(type="F16"))["model"].write_bytes(b"GGUF")
    put_in_ollama(store, f"{LIBRARY}/turns/latest", model=tiny_gguf, messages=[3])
    folder = store / "manifests" / LIBRARY / "good"
    (folder / "empty").touch()
    (folder / ".DS_Store").touch()
    (folder / "out").write_text(json.dumps({"layers": [{"digest": f"sha256:../../{tiny_gguf}"}]}))
    assert names() == ["good:latest"]
    causes = ["no GGUF weights", "incomplete", "not valid JSON", "not one of Ollama's", "messages are not"]
    assert [cause in reason for cause, reason in zip(causes, Catalog().left_out(), strict=True)] == [True] * 5


def test_ollamas_store_is_never_written_to(machine, tiny_gguf):
    put_in_ollama(machine / "ollama", f"{LIBRARY}/m/latest", model=tiny_gguf)
    before, steps = files_of(machine / "ollama"), []
    assert Catalog().pull("m", steps.append, lambda: False).name == "m:latest"
    with pytest.raises(ReadOnlyModelError, match="ollama rm"):
        Catalog().remove("m")
    assert ([step.status for step in steps], files_of(machine / "ollama")) == (["success"], before)


def test_a_list_of_given_models_has_no_others_and_does_not_change(cached):
    catalog = Catalog.of([ModelEntry("a.gguf", "x"), ModelEntry("o/r:Q8_0", "y")])
    assert [catalog.get(name).source for name in ("A.gguf:latest", "hf.co/o/r:q8_0")] == ["x", "y"]
    assert catalog.find("Owner/Repo") is None
    for change in (lambda: catalog.remove("a.gguf"), lambda: catalog.pull("Owner/Repo", print, bool)):
        with pytest.raises(ReadOnlyModelError):
            change()
    with pytest.raises(ForerunError, match="two of the models are named a"):
        Catalog.of([ModelEntry("a", "x"), ModelEntry("a", "y")])


def test_details_are_alike_for_a_folder_and_its_gguf_file(cached, tiny_folder):
    count = sum(tensor.size for _, tensor in tiny.read_tensors(tiny_folder))
    for name, kind, stored in (("Owner/Repo", "safetensors", "BF16"), ("Owner/Repo:Q8_0", "gguf", "Q8_0")):
        found = details(Catalog().get(name))
        assert (found.format, found.type, found.family, found.parameters) == (kind, stored, "llama", count)
        assert (found.context, found.width) == (1024, tiny.CONFIG["hidden_size"])
        assert (found.template, found.capabilities) == (tiny.TEMPLATE, ("completion",))
        assert json.loads(json.dumps(found.info))["llama.context_length"] == 1024
    assert details(Catalog().resolve("Owner/Repo:Q8_0")) == found


def test_capabilities_follow_the_template_in_use_and_the_tokens(gguf):
    fills = {f"tokenizer.ggml.fim_{role}_token_id": 1 for role in ("pre", "suf", "mid")}
    entry = ModelEntry("m", str(gguf(metadata=fills)), settings={"chat_template": "{{ tools }}<think>"})
    assert details(entry).capabilities == ("completion", "tools", "thinking", "insert")
    with pytest.raises(ForerunError, match="absent"):
        details(ModelEntry("absent", str(Path(entry.source).with_name("absent"))))
