"""Towers, projectors and processors against transformers', on tiny random models."""

import json

import numpy as np
import pytest
import torch
import transformers
from models.replay import checkpoint_of
from vision import FAMILIES, drawn, last_logits, picture_rows, seeing_folder, their_inputs, their_processor

from forerun import ForerunError
from forerun.models import open_checkpoint, record_plan, record_vision
from forerun.models.sight import sees_at
from forerun.models.tower import PIXELS
from forerun.plan.weights import QuantType

PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
CASES = {
    "idefics3": ("idefics3", {}),
    "idefics3, three tiles long": ("idefics3", {"pixels": {"size": {"longest_edge": 75}, "resample": 3}}),
    "idefics3, unsplit": ("idefics3", {"pixels": {"do_image_splitting": False, "do_normalize": False}}),
    "smolvlm": ("idefics3", {"outer": {"model_type": "smolvlm"}, "tower": {"model_type": "smolvlm_vision"}}),
    "gemma3": ("gemma3", {}),
    "gemma3, pan and scan": ("gemma3", {"pixels": PAN_AND_SCAN}),
    "mistral3": ("mistral3", {}),
    "mistral3, other settings": (
        "mistral3",
        {"outer": {"multimodal_projector_bias": True}, "tower": {"hidden_act": "gelu", "rope_theta": 30.0}},
    ),
}
SIZES = [(60, 40), (33, 100), (64, 64), (1, 1), (5, 9), (84, 1), (1, 70), (301, 97), (1201, 900), (45, 41)]


def opened(tmp_path, case):
    family, changes = CASES[case]
    folder = seeing_folder(tmp_path, family, **changes)
    checkpoint = checkpoint_of(folder)
    asked = PAN_AND_SCAN if "scan" in case else {}  # transformers takes these only as arguments
    return folder, checkpoint, record_vision(checkpoint, "bf16"), asked


def in_blocks(pixels, patch, block):
    """[channel, y, x] as patches, a square of them at a time, by torch's own unfolding."""
    squares = torch.nn.functional.unfold(pixels[None], patch * block, stride=patch * block)[0].T
    squares = squares.reshape(-1, 3, patch * block, patch * block)
    return torch.nn.functional.unfold(squares, patch, stride=patch).mT.flatten(0, 1).numpy()


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_pixels_are_the_processors(tmp_path, case):
    folder, _, vision, asked = opened(tmp_path, case)
    processor, text = their_processor(folder), f"a\n{vision.placeholder}\nb"
    patch = FAMILIES[CASES[case][0]]["tower"]["patch_size"]
    for size in SIZES:
        image = drawn(1, *size)
        theirs = their_inputs(processor, text, [image], **asked)
        tokens, [placed] = vision.encode(text, [size])
        assert tokens == theirs.input_ids[0].tolist(), size
        assert [i for run in placed.runs for i in range(*run)] == [
            i for i, token in enumerate(tokens) if token == vision.token
        ]
        tiles = [x.inputs[PIXELS][:, : 3 * patch**2] for x in vision.tiles(image)]
        assert tuple(map(len, tiles)) == placed.layout.patches
        assert max(placed.layout.patches) <= vision.most_patches
        for ours, pixels in zip(tiles, theirs.pixel_values.flatten(0, -4), strict=True):
            np.testing.assert_array_equal(ours, in_blocks(pixels, patch, 2), str(size))


@pytest.mark.parametrize("case", CASES)
def test_logits_after_two_pictures_are_transformers(tmp_path, case):
    folder, checkpoint, vision, asked = opened(tmp_path, case)
    images = [drawn(2, 70, 30), drawn(3, 45, 50)]
    text = f"<|im_start|>the\n{vision.placeholder}and then {vision.placeholder} hello"
    inputs = their_inputs(their_processor(folder), text, images, **asked)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        theirs = model(**inputs).logits[0, -1].numpy()
    ours = last_logits(record_plan(checkpoint), vision, text, images)
    assert np.abs(ours - theirs).max() < 0.01
    assert np.abs(last_logits(record_plan(checkpoint), vision, text, images[::-1]) - theirs).max() > 0.05


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(20_000, 1), (1, 20_000)])
def test_a_picture_one_pixel_thin_has_rows(tmp_path, family, size):
    vision = record_vision(open_checkpoint(seeing_folder(tmp_path, family)))
    rows = picture_rows(vision, drawn(0, *size))
    assert len(rows) == vision.layout(*size).rows > 0
    assert np.isfinite(rows).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_is_q8_unless_floats_are_asked_for(tmp_path, family):
    checkpoint = open_checkpoint(seeing_folder(tmp_path, family))
    visions = {weights: record_vision(checkpoint, weights) for weights in ("auto", "q8", "q4", "bf16")}
    for weights, vision in visions.items():
        patches, *others = (*vision.tower.matrices, *vision.projector.matrices)
        assert patches.form is QuantType.BF16
        assert {x.form for x in others} == {QuantType.BF16 if weights == "bf16" else QuantType.Q8}
    exact, rounded = (picture_rows(visions[weights], drawn(0)) for weights in ("bf16", "auto"))
    assert 0 < np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)
    assert visions["auto"].identity == visions["q8"].identity != visions["bf16"].identity


def changed(file, **values):
    return lambda folder: (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | values)
    )


def without_a_processor(folder):
    for file in folder.glob("*processor_config.json"):
        file.unlink()


TOWER = FAMILIES["idefics3"]["tower"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (changed("config.json", model_type="llava"), "lacks the vision tower of 'llava'; it runs .*idefics3"),
        (changed("config.json", vision_config=[1]), "vision_config must be a JSON object"),
        (changed("config.json", vision_config=TOWER | {"num_hidden_layers": 3}), r"layers\.2.* is missing"),
        (changed("config.json", vision_config=TOWER | {"num_hidden_layers": 1}), "wrongly leave out"),
        (changed("config.json", vision_config=TOWER | {"hidden_act": "relu"}), "lacks hidden_act='relu'"),
        (changed("config.json", vision_config=TOWER | {"num_attention_heads": 3}), "not make 3 heads"),
        (changed("config.json", scale_factor=3), "4 patches a side do not merge 3 at a time"),
        (changed("preprocessor_config.json", image_std=[1, 0, 1]), "image_std must be three numbers"),
        (changed("preprocessor_config.json", size={"height": 9}), "size.longest_edge must be an integer"),
        (changed("preprocessor_config.json", max_image_size=16), "not the 32 that its tower reads"),
        (changed("preprocessor_config.json", do_resize=False), "lacks do_resize=False"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "preprocessor_config.json"),
        (without_a_processor, "it lacks preprocessor_config.json"),
    ],
)
def test_a_tower_that_cannot_run_says_why_and_leaves_the_text_half_alone(tmp_path, damage, cause):
    damage(seeing_folder(tmp_path))
    checkpoint = open_checkpoint(tmp_path)
    assert record_plan(checkpoint).vocabulary
    with pytest.raises(ForerunError, match=cause):
        record_vision(checkpoint)


def test_a_model_of_text_alone_says_so(tiny_folder, tmp_path):
    assert sees_at(seeing_folder(tmp_path))
    assert not sees_at(tiny_folder)
    with pytest.raises(ForerunError, match="reads no pictures: it is a model of text alone"):
        record_vision(open_checkpoint(tiny_folder))


def test_each_picture_needs_one_placeholder_and_a_users_text_makes_none(tmp_path):
    vision = record_vision(open_checkpoint(seeing_folder(tmp_path)))
    quoted = vision.tokenizer.quote("<image>")
    tokens, [placed] = vision.encode(f"<image>{quoted}", [(9, 9)])
    assert tokens.count(vision.token) == placed.layout.rows
    with pytest.raises(ForerunError, match="has 0 of <image> for 1 pictures"):
        vision.encode(quoted, [(9, 9)])
