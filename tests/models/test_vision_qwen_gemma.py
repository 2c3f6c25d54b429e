"""Qwen3-VL, Qwen3.5 and Gemma 4 see as they do in transformers and in llama.cpp."""

import functools
import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
import vision_qwen_gemma as models
from models import replay
from models.replay import checkpoint_of
from models.replay_pictures import FOLLOWING, replayed, their_logits
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from vision import CONVERTED, drawn, picture_rows

from forerun import LLM, ForerunError, SamplingParams
from forerun.models import record_plan, record_vision
from forerun.models.tower import PIXELS
from forerun.options import Options
from forerun.runtime.runner import Model
from forerun.runtime.tower import tower_bytes

each_model = pytest.mark.parametrize("name", models.CASES)
PICTURES = [drawn(1, 61, 37), drawn(2, 30, 90), drawn(3, 9, 9)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        model = models.build(name)
        return model, models.save(name, model, tmp_path_factory.mktemp(name))

    return make


def vision_of(path, mmproj=None):
    return record_vision(checkpoint_of(path), "bf16", mmproj and str(mmproj))


def edited(folder, path, file, change):
    """A copy of a folder, in which `change` has altered one JSON file."""
    file = shutil.copytree(folder, path / "edited") / file
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))
    return file.parent


@each_model
@pytest.mark.parametrize("count", [1, 3])
def test_a_prompt_with_pictures_and_what_is_decoded_after_it_match_transformers(made, name, count):
    (model, folder), images = made(name), PICTURES[:count]
    one = models.placeholder(name)
    text = f"hello {one} and then{one * (count - 1)}?"
    inputs = models.their_inputs(name, folder, text, images)
    tokens, logits = replayed(checkpoint_of(folder), text, images)
    assert tokens == inputs["input_ids"][0].tolist()
    assert np.abs(logits - their_logits(model, inputs)).max() < 0.02  # the cache is f16


@each_model
def test_a_chat_that_goes_on_with_a_second_picture_has_transformers_logprobs(made, name):
    (model, folder), one = made(name), models.placeholder(name)
    messages = [
        {"role": "user", "content": [PICTURES[0], "What is this?"]},
        {"role": "assistant", "content": "Boxes."},
        {"role": "user", "content": ["And this?", PICTURES[1]]},
    ]
    turns = f"user\n{one}What is this?", "assistant\nBoxes.", f"user\nAnd this?{one}"
    text = "".join(f"<|im_start|>{x}<|im_end|>\n" for x in turns) + "<|im_start|>assistant\n"
    params = SamplingParams(max_tokens=6, seed=1, logprobs=0, ignore_eos=True)
    with LLM(folder, weights="bf16", threads=1, draft_rows=4, prefill_chunk=32) as llm:
        llm.chat(messages[:1], params)
        out = llm.chat(messages, params)
    assert out.stats.pictures_encoded == 1
    assert out.stats.cached_tokens > 0

    inputs = models.their_inputs(name, folder, text, PICTURES[:2])
    assert out.stats.prompt_tokens == inputs["input_ids"].shape[1]
    theirs = torch.from_numpy(their_logits(model, inputs, out.token_ids[:-1])[-6:]).log_softmax(-1)
    assert [x.logprob for x in out.logprobs] == pytest.approx(
        theirs[range(6), out.token_ids].tolist(), abs=0.02
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"])
def test_text_alone_matches_transformers_through_prefill_decode_and_rollback(made, name):
    model, folder = made(name)
    ours = replay.replayed(record_plan(checkpoint_of(folder)))
    assert np.abs(ours - replay.their_logits(model)).max() < 0.02


def test_experts_mean_the_same_transposed_or_not(made, tmp_path):
    model, published = made("qwen3_vl_moe")
    plain = models.save("qwen3_vl_moe", model, tmp_path, as_published=False)
    shapes = [dict(tiny.read_tensors(x)) for x in (published, plain)]
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    assert [x[name].shape for x in shapes] == [(3, 96, 64), (3, 64, 96)]
    assert np.array_equal(*(replay.replayed(record_plan(checkpoint_of(x))) for x in (published, plain)))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_small", "gemma4_unified"])
@pytest.mark.parametrize("size", [(61, 37), (20, 12), (1, 1), (150, 1), (2, 99), (1500, 900), (64, 64)])
def test_pixels_have_the_bits_of_transformers_processor(made, name, size):
    folder, image = made(name)[1], drawn(4, *size)
    theirs = models.their_inputs(name, folder, models.placeholder(name), [image])
    vision = vision_of(folder)
    [tile], layout = vision.tiles(image), vision.layout(*size)
    assert layout.rows == (theirs["input_ids"] == models.PICTURE).sum()
    assert layout.patches == (len(tile.tokens),)

    expected = theirs["pixel_values"].numpy()
    if models.is_qwen(name):  # which repeats each channel for a second frame
        expected = expected.reshape(len(expected), 3, 2, -1)[:, :, 0].reshape(len(expected), -1)
    elif name == "gemma4_small":  # which lists its patches row by row, and doubles them in the model
        places = theirs["image_position_ids"][0].tolist()
        expected = 2 * (expected[0, [places.index(x) for x in tile.positions[:, :2].tolist()]] - 0.5)
    else:
        expected = expected[0, : layout.rows]
    assert np.array_equal(tile.inputs[PIXELS][:, : expected.shape[1]], expected)


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((480, 270), (34, 60)),  # a screen of 1920 by 1080, at a quarter of the scale, keeps its size
        ((8000, 6000), (39, 52)),
        ((5000, 1), (1, 566)),  # transformers refuses these
        ((1, 1_000_000), (2048, 1)),
    ],
)
def test_qwen_makes_at_most_2048_rows_of_a_picture_of_any_shape(made, tmp_path, size, grid):
    published = {"size": {"shortest_edge": 64 * 64, "longest_edge": 16384 * 64}}  # in rows of 8 by 8 pixels
    vision = vision_of(
        edited(made("qwen3_5")[1], tmp_path, "preprocessor_config.json", lambda x: x.update(published))
    )
    layout = vision.layout(*size)
    assert layout.grid == grid
    assert layout.patches[0] <= vision.most_patches == 4 * 2048


@pytest.mark.parametrize(("least", "most"), [(1, 1), (4, 64), (64, 64), (256, 1280)])
def test_qwens_sizes_are_transformers_and_a_lower_limit_takes_less_memory(made, tmp_path, least, most):
    stated = {"min_pixels": 64 * least, "max_pixels": 64 * most}
    vision = vision_of(
        edited(made("qwen3_5")[1], tmp_path, "preprocessor_config.json", lambda x: x.update(stated))
    )
    assert vision.most_patches < 4 * 2048
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist()
    for height, width in (x for x in sides if max(x) <= 200 * min(x)):
        layout = vision.layout(width, height)
        assert tuple(8 * x for x in layout.grid) == smart_resize(height, width, 8, **stated)
        assert layout.patches[0] <= vision.most_patches


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_large", "gemma4_unified"])
def test_a_picture_one_pixel_high_is_read(made, name):
    vision = vision_of(made(name)[1])
    rows = picture_rows(vision, drawn(5, 700, 1))
    assert len(rows) == vision.layout(700, 1).rows
    assert np.isfinite(rows).all()


def test_a_picture_that_outruns_gemmas_learned_positions_is_refused():
    with pytest.raises(ForerunError, match="900 by 3 pixels is too narrow"):
        vision_of(CONVERTED / "gemma4_large.gguf").layout(900, 3)


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("qwen3_vl", "preprocessor_config.json", {"merge_size": 3}, "merge_size=3"),
        ("qwen3_vl", "preprocessor_config.json", {"max_pixels": "many"}, "max_pixels must be an integer"),
        (
            "qwen3_vl",
            "config.json",
            {"deepstack_visual_indexes": [0, 9]},
            "has 1 deep stacks, but .* takes 2",
        ),
        (
            "qwen3_5",
            "config.json",
            {"rope_parameters": {"rope_type": "yarn"}},
            "lacks the rope .* in a tower",
        ),
        ("qwen3_5", "config.json", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("gemma4_large", "config.json", {"use_clipped_linears": True}, "input_min is missing"),
        ("gemma4_large", "processor_config.json", {"max_soft_tokens": 5000}, "from 1 to 1120"),
    ],
)
def test_settings_that_forerun_cannot_follow_are_refused_and_leave_text_alone(
    made, tmp_path, name, file, change, cause
):
    def alter(document):
        document.get("vision_config", document.get("image_processor", document)).update(change)

    folder = edited(made(name)[1], tmp_path, file, alter)
    with pytest.raises(ForerunError, match=cause):
        vision_of(folder)
    assert record_plan(checkpoint_of(folder)).vocabulary == models.PICTURE + 3


@pytest.mark.parametrize(
    ("model", "tower", "cause"),
    [
        ("qwen3_5", "qwen3_vl", "has 2 deep stacks, but .* takes 0"),
        ("gemma4_large", "qwen3_5", "not with gemma4_text"),
        ("qwen3_5", "gemma4_large", "its tower is Gemma 4's"),
    ],
)
def test_the_tower_of_another_model_of_the_same_width_is_refused(model, tower, cause):
    with pytest.raises(ForerunError, match=cause):
        vision_of(CONVERTED / f"{model}.gguf", CONVERTED / f"mmproj-{tower}.gguf")


@each_model
def test_converted_files_give_what_llama_cpp_and_transformers_did(name):
    checkpoint, theirs = checkpoint_of(CONVERTED / f"{name}.gguf"), np.load(CONVERTED / f"{name}.npz")
    image, text = models.converted_picture(name), models.CONVERTED_PROMPT.format(models.placeholder(name))

    def last_logits():
        return replayed(checkpoint, text, [image], "f16")[1][-1 - len(FOLLOWING)]

    rows = picture_rows(record_vision(checkpoint, "f16"), image)
    assert np.abs(rows[:: models.EVERY] - theirs["rows"]).max() < 0.02
    assert np.abs(last_logits() - theirs["transformers"]).max() < 0.02
    if name == "gemma4_small":  # llama.cpp tells the causal models by their published widths
        checkpoint.config["use_bidirectional_attention"] = "vision"
    assert np.abs(last_logits() - theirs["logits"]).max() < 0.02


def as_ollama(name, path, tower):
    """The converted model with these tensors of a tower in its own file, as Ollama's library has it."""
    model, mmproj = (gguf.GGUFReader(CONVERTED / x) for x in (f"{name}.gguf", f"mmproj-{name}.gguf"))
    kind = model.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, kind)
    for key in (
        "block_count",
        "embedding_length",
        "attention.head_count",
        "patch_size",
        "image_mean",
        "image_std",
    ):
        field = mmproj.fields[f"clip.vision.{key}"]
        writer.add_key_value(f"{kind}.vision.{key}", field.contents(), *field.types)
    if models.is_qwen(name):
        writer.add_array(f"{kind}.vision.deepstack_visual_indexes", [0, 1])
    else:
        writer.add_uint32(f"{kind}.vision.feed_forward_length", 48)
    for key, field in model.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", f"{kind}.n_deepstack")):
            writer.add_key_value(key, field.contents(), *field.types)
    for x in model.tensors:
        writer.add_tensor(x.name, x.data, raw_dtype=x.tensor_type)
    for key, value in tower.items():
        writer.add_tensor(key, np.ascontiguousarray(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_qwen_sees_from_a_file_in_ollamas_form(made, tmp_path):
    folder, tower = made("qwen3_vl")[1], {}
    names = {
        "model.visual": "v",
        "blocks": "blk",
        "embed.proj": "embed",
        "attn.proj": "attn_out",
        "_list": "",
    }
    for name, value in tiny.read_tensors(folder):
        for old, new in names.items():
            name = name.replace(old, new)
        if "attn.qkv" in name:
            tower |= {
                name.replace(".qkv", f"_{x}"): part for x, part in zip("qkv", np.split(value, 3), strict=True)
            }
        elif name.startswith("v."):
            tower[name] = value.reshape(-1, *value.shape[2:]) if value.ndim == 5 else value
    file, image = as_ollama("qwen3_vl", tmp_path / "blob", tower), drawn(0, 64, 64)
    assert np.array_equal(picture_rows(vision_of(file), image), picture_rows(vision_of(folder), image))
    assert record_plan(checkpoint_of(file)).stand_in_width == 3 * 64


def test_gemma_sees_from_a_file_in_ollamas_form(tmp_path):
    tower = {x.name: x.data for x in gguf.GGUFReader(CONVERTED / "mmproj-gemma4_small.gguf").tensors}
    file = as_ollama("gemma4_small", tmp_path / "blob", tower | {"v.clamp_data": np.zeros(60, np.float32)})
    both = (picture_rows(vision_of(x), PICTURES[2]) for x in (file, CONVERTED / "gemma4_small.gguf"))
    assert np.array_equal(*both)


def _sizes(width, inner, heads, kv_heads, **others):
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(keys, (width, inner, heads, kv_heads), strict=True)) | {"num_hidden_layers": 4} | others


_QWEN_ROPE = {"rope_theta": 5e6, "rope_scaling": {"mrope_section": [24, 20, 20], "rope_type": "default"}}
_QWEN_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_GEMMA_LARGE = _sizes(1152, 4304, 16, 16, head_dim=72, num_hidden_layers=27, standardize=True)
_GEMMA_TEXT = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
# The published towers whole, before a few layers of their decoders.
PUBLISHED = {
    "Qwen3-VL-2B": (
        "qwen3_vl",
        _sizes(2048, 6144, 16, 8, **_QWEN_ROPE),
        {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "deepstack_visual_indexes": [5, 11, 17],
        },
    ),
    "Qwen3-VL-30B-A3B": (
        "qwen3_vl_moe",
        _sizes(2048, 6144, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768, **_QWEN_ROPE),
        _QWEN_LARGE | {"deepstack_visual_indexes": [8, 16, 24]},
    ),
    "Qwen3.5-27B": ("qwen3_5", _sizes(5120, 17408, 24, 4), _QWEN_LARGE | {"deepstack_visual_indexes": []}),
    "gemma-4-E2B": ("gemma4_small", _sizes(1536, 6144, 8, 1), {"use_clipped_linears": True}),
    "gemma-4-31B": ("gemma4_large", _sizes(5376, 21504, 32, 16, **_GEMMA_TEXT), _GEMMA_LARGE),
    "gemma-4-12B": ("gemma4_unified", _sizes(3840, 15360, 16, 8), {}),
}


@pytest.mark.parametrize("published", PUBLISHED)
def test_the_published_sizes_record_and_fit(made, tmp_path, published):
    name, text, tower = PUBLISHED[published]
    tower = tower | ({"out_hidden_size": text["hidden_size"]} if models.is_qwen(name) else {})
    config = transformers.AutoConfig.for_model(models.CASES[name][0], text_config=text, vision_config=tower)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    folder = shutil.copytree(made(name)[1], tmp_path / "m")
    config.save_pretrained(folder)
    stated = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stated}))

    table, end = {}, 0  # a file of holes, which takes no room on the disk
    for key, x in model.state_dict().items():
        table[key] = {"dtype": "BF16", "shape": x.shape, "data_offsets": [end, end := end + 2 * x.numel()]}
    with (folder / "model.safetensors").open("wb") as stream:
        header = json.dumps(table).encode()
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + end)

    checkpoint = checkpoint_of(folder, "auto")
    plan, vision = record_plan(checkpoint), record_vision(checkpoint)
    assert sum(x.width for x in vision.projector.outputs.values()) == plan.stand_in_width
    assert vision.layout(1920, 1080).rows == (2040 if models.is_qwen(name) else 264)
    theirs = sum(x.numel() for key, x in model.named_parameters() if "vis" in key and "pos" not in key)
    most = 2 if name == "gemma4_unified" else 1.2  # whose first matrix is most of it, and keeps its type
    assert theirs < vision.tower.weight_bytes + vision.projector.weight_bytes < most * theirs
    assert tower_bytes(vision, Model(published, plan, 4096, 64), Options()) < 2e9  # with the largest picture
