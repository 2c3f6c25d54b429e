"""Towers in GGUF files: those of llama.cpp's own converter, and how each is found."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from models.replay import checkpoint_of
from vision import CONVERTED, CONVERTED_CASES, drawn, last_logits, picture_rows

from forerun import ForerunError
from forerun.load.mmproj import mmproj_among
from forerun.models import open_checkpoint, record_plan, record_vision
from forerun.models.sight import sees_at
from forerun.plan.weights import QuantType


def rows_of(model, mmproj=None):
    return picture_rows(record_vision(open_checkpoint(model), mmproj=mmproj), drawn(0))


@pytest.mark.parametrize("family", CONVERTED_CASES)
def test_rows_and_logits_are_llama_cpps(family):
    (size, prompt, _), theirs = CONVERTED_CASES[family], np.load(CONVERTED / f"{family}.npz")
    checkpoint, image = checkpoint_of(CONVERTED / f"{family}.gguf", "auto"), drawn(0, *size)
    vision = record_vision(checkpoint)
    assert {x.form for x in vision.tower.matrices[1:]} == {QuantType.F16}  # as the model's are
    rows = picture_rows(vision, image)
    if family == "mistral3":  # llama.cpp counts each [IMG_BREAK] among the picture's rows
        kept = np.arange(1, len(theirs["rows"]) + 1) % (size[0] // 14 + 1) > 0
    else:
        kept = slice(None)
    assert np.abs(rows - theirs["rows"][kept]).max() < 0.02
    text = prompt.replace("\n", "").format(vision.placeholder)  # it leaves Gemma's newlines to its caller
    assert np.abs(last_logits(record_plan(checkpoint), vision, text, [image]) - theirs["logits"]).max() < 0.02


def rewritten(path, sources, keys=lambda key: key, tensor=lambda name, data: (name, data), **values):
    """These files' keys and tensors as one, each changed by its function."""
    readers = [gguf.GGUFReader(CONVERTED / f"{source}.gguf") for source in sources]
    writer = gguf.GGUFWriter(path, readers[0].fields["general.architecture"].contents())
    for key, field in {keys(key): x for reader in readers for key, x in reader.fields.items()}.items():
        if key and not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, values.get(key, field.contents()), *field.types)
    for each in (x for reader in readers for x in reader.tensors):
        writer.add_tensor(*tensor(each.name, each.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def renamer(names):
    def rename(name, data):
        for old, new in names.items():
            name = name.replace(old, new) if name.startswith(("v.", "mm.")) else name
        return name, data

    return rename


def test_an_older_file_has_the_halves_of_its_mlps_misnamed(tmp_path):
    swap, model = renamer({"ffn_up": "?", "ffn_down": "ffn_up", "?": "ffn_down"}), CONVERTED / "gemma3.gguf"
    older = rewritten(tmp_path / "older", ["mmproj-gemma3"], tensor=swap)
    assert np.array_equal(rows_of(model, older), rows_of(model))


OLLAMA_NAMES = {
    "gemma3": {"_embd": "_embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "mm.": "mm.mm_"}
    | {"attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "mistral3": {"patch_embd": "patch_conv", "pre_ln": "encoder_norm", "attn_out": "attn_output"}
    | {"ln1": "attn_norm", "ln2": "ffn_norm", "mm.1": "mm.linear_1", "mm.2": "mm.linear_2"}
    | {"patch_merger": "patch_merger.merging_layer", "input_norm": "norm"},
}


@pytest.mark.parametrize("family", OLLAMA_NAMES)
def test_a_file_in_ollamas_form_holds_its_own_tower(tmp_path, family):
    def keys(key):
        key = key.replace("clip.vision.spatial", "clip.spatial").replace("llama.", f"{family}.")
        return key.replace("clip", family) if key.startswith(("clip.vision", "clip.spatial")) else key

    def tensor(name, data):
        if family == "mistral3" and name.startswith("v.") and name.endswith(("_q.weight", "_k.weight")):
            data = data.reshape(2, 8, 2, -1).swapaxes(1, 2).reshape(data.shape)  # transformers' order
        return renamer(OLLAMA_NAMES[family])(name, data)

    whole = rewritten(tmp_path / "blob", [family, f"mmproj-{family}"], keys, tensor)
    assert sees_at(Path(whole))
    assert np.array_equal(rows_of(whole), rows_of(CONVERTED / f"{family}.gguf"))


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("mmproj-a-4b-Q8_0 mmproj-a-4b-f16 mmproj-a-4b-F32 mmproj-b-4b-f16", "mmproj-a-4b-f16"),
        ("a-4b-Q8_0 mmproj-BF16 mmproj-F32", "mmproj-BF16"),
        ("mmproj-model-f16 mtp-a-4b-Q8_0", "mmproj-model-f16"),
        ("A-4B.mmproj-Q8_0 mmproj-F16 b-4b-Q8_0", "A-4B.mmproj-Q8_0"),
        ("b-4b-Q8_0 mmproj-F16", None),  # it may be either model's
        ("mmproj-a-12b-F16", None),
        ("a-4b-Q8_0", None),
    ],
)
def test_a_companion_is_known_by_its_name(files, found):
    names = [f"{name}.gguf" for name in ("a-4b-Q4_K_M", *files.split())]
    assert mmproj_among(names[0], names) == (found and f"{found}.gguf")


def test_a_companion_lies_beside_the_model_or_is_named(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    model = shutil.copy(CONVERTED / "idefics3.gguf", tmp_path / "Q8_0" / "m-Q8_0.gguf")
    assert not sees_at(model)
    with pytest.raises(ForerunError, match=r"reads no pictures: no mmproj file .* name one with mmproj"):
        rows_of(model)
    named = rows_of(model, str(CONVERTED / "mmproj-idefics3.gguf"))
    shutil.copy(CONVERTED / "mmproj-idefics3.gguf", tmp_path / "mmproj-F16.gguf")
    assert sees_at(model)
    assert np.array_equal(rows_of(model), named)


def test_a_wrong_or_damaged_companion_fails_pictures_and_not_text(tmp_path):
    model, mmproj = shutil.copy(CONVERTED / "idefics3.gguf", tmp_path / "m.gguf"), tmp_path / "mmproj-m.gguf"
    whole = (CONVERTED / "mmproj-idefics3.gguf").read_bytes()
    for cause, write in {
        "is truncated": lambda: mmproj.write_bytes(whole[:-99]),
        "is no mmproj file": lambda: shutil.copy(model, mmproj),
        "another width": lambda: rewritten(mmproj, ["mmproj-idefics3"], **{"clip.vision.projection_dim": 64}),
        "tower of 'ldp'": lambda: rewritten(mmproj, ["mmproj-idefics3"], **{"clip.projector_type": "ldp"}),
        "no vision tower": lambda: rewritten(mmproj, ["mmproj-idefics3"], **{"clip.has_vision_encoder": 0}),
    }.items():
        write()
        assert record_plan(open_checkpoint(model)).vocabulary
        with pytest.raises(ForerunError, match=cause):
            rows_of(model)
    with pytest.raises(ForerunError, match=r"absent\.gguf is not a regular file"):
        rows_of(model, str(tmp_path / "absent.gguf"))
