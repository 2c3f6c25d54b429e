"""Tiny seeded models that see, in folders that transformers loads too, and pictures to show them."""

import json
import math
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import tiny
from PIL import Image, ImageDraw

from forerun.backends.cpu import CpuBackend
from forerun.plan.batch import Capacity, Segment
from forerun.plan.shapes import pages_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}PLACEHOLDER{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]

# The first of a family's tokens is its template's placeholder, and they are numbered on from tiny's.
FAMILIES = {
    # Up to 2 by 2 tiles and the whole, of 4 rows each.
    "idefics3": {
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
        "outer": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "image_token_id": tiny.VOCAB_SIZE,
            "scale_factor": 2,
        },
        "text": {},
        "tower": _TOWER | {"model_type": "idefics3_vision", "image_size": 32, "patch_size": 8},
        "pixels": _HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        "processor": {"image_seq_len": 4},
    },
    # 16 rows that see each other. As in the real one, neither heads nor patches have sizes that kernels take.
    "gemma3": {
        "tokens": ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
        "outer": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "boi_token_index": tiny.VOCAB_SIZE,
            "eoi_token_index": tiny.VOCAB_SIZE + 1,
            "image_token_index": tiny.VOCAB_SIZE + 2,
            "mm_tokens_per_image": 16,
        },
        "text": {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": 16,
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "tower": _TOWER
        | {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 7, "num_attention_heads": 4}
        | {"vision_use_head": False},
        "pixels": _HALVES | {"size": {"height": 56, "width": 56}, "image_seq_length": 16},
        "processor": {"image_seq_length": 16},
    },
    # A row for each 14 by 14 pixels, up to 6 by 6 of them.
    "mistral3": {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "outer": {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "image_token_index": tiny.VOCAB_SIZE,
            "spatial_merge_size": 2,
        },
        "text": {"model_type": "mistral", "sliding_window": None},
        "tower": _TOWER
        | {"model_type": "pixtral", "image_size": 84, "patch_size": 7, "head_dim": 16, "hidden_act": "silu"}
        | {"rope_theta": 10000.0},
        "pixels": {
            "size": {"longest_edge": 84},
            "patch_size": 7,
            "image_mean": [0.48, 0.46, 0.41],
            "image_std": [0.27, 0.26, 0.28],
        },
        "processor": {"patch_size": 7, "spatial_merge_size": 2},
    },
}
# What llama.cpp was shown: a picture of a size that needs little resizing, and a prompt; and what differs.
CONVERTED = Path(__file__).parent / "converted" / "vision"
CONVERTED_CASES = {
    "idefics3": ((64, 64), "the{} hello", {"architectures": ["VLlama3ForCausalLM"]}),
    "gemma3": ((56, 56), "the\n\n{}\n\n hello", {"layer_types": ["sliding_attention"] * 2}),
    "mistral3": ((70, 42), "the{} hello", {"tower": {"num_hidden_layers": 3}}),  # the converter needs three
}
_PROCESSORS = {"idefics3": "Idefics3", "gemma3": "Gemma3", "mistral3": "Pixtral"}
_GEMMA_ROLES = ("boi_token", "eoi_token", "image_token")


def seeing_folder(path, family="idefics3", *, seed=0, dtype="bf16", outer=(), tower=(), pixels=(), **text):
    """Write a checkpoint. `outer`, `tower` and `text` go into its config, `pixels` into its processor's."""
    path, own, rng = Path(path), FAMILIES[family], np.random.default_rng(seed + 1)
    path.mkdir(parents=True, exist_ok=True)
    usual = {key: value for key, value in tiny.CONFIG.items() if key != "architectures"}
    text = usual | {"vocab_size": tiny.VOCAB_SIZE + len(own["tokens"])} | own["text"] | text
    config = {"model_type": family, "tie_word_embeddings": text["tie_word_embeddings"], **own["outer"]}
    config |= {"text_config": text, "vision_config": own["tower"] | dict(tower), **dict(outer)}

    def random(*shape, around=0.0):
        spread = 1 / math.sqrt(math.prod(shape[1:])) if shape[1:] else 0.2
        return (around + spread * rng.standard_normal(shape)).astype(np.float32)

    tensors = _TENSORS[family](config, tiny.random_tensors(text, seed), random)
    tiny.write_safetensors(path / "model.safetensors", tensors, dtype)

    tiny.write_tokenizer(path)
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_special_tokens(own["tokens"])
    tokenizer.save(str(path / "tokenizer.json"))
    settings = json.loads((path / "tokenizer_config.json").read_text(encoding="utf-8"))
    settings["chat_template"] = _TEMPLATE.replace("PLACEHOLDER", own["tokens"][0])
    if family == "gemma3":
        settings["extra_special_tokens"] = dict(zip(_GEMMA_ROLES, own["tokens"], strict=True))
    kind = {"image_processor_type": f"{_PROCESSORS[family]}ImageProcessor"}
    documents = {
        "config.json": config,
        "tokenizer_config.json": settings,
        "preprocessor_config.json": kind | own["pixels"] | dict(pixels),
        "processor_config.json": {"processor_class": f"{_PROCESSORS[family]}Processor"} | own["processor"],
    }
    for name, document in documents.items():
        (path / name).write_text(json.dumps(document), encoding="utf-8")
    return path


def _siglip(prefix, tower, random):
    width, inner, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    shapes = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)}
    for layer in range(tower["num_hidden_layers"]):
        parts = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
        parts |= {"layer_norm1": (width,), "layer_norm2": (width,)}
        parts |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
        shapes |= {f"encoder.layers.{layer}.{name}": shape for name, shape in parts.items()}
    tensors = {"embeddings.position_embedding.weight": random((tower["image_size"] // patch) ** 2, width)}
    for name, shape in shapes.items():
        tensors |= {
            f"{name}.weight": random(*shape, around=len(shape) == 1),
            f"{name}.bias": random(shape[0]),
        }
    return {prefix + name: value for name, value in tensors.items()}


def _idefics3(config, text, random):
    tower, width = config["vision_config"], config["text_config"]["hidden_size"]
    projection = random(width, tower["hidden_size"] * config["scale_factor"] ** 2)
    return (
        {name.replace("model.", "model.text_model."): value for name, value in text.items()}
        | _siglip("model.vision_model.", tower, random)
        | {"model.connector.modality_projection.proj.weight": projection}
    )


def _gemma3(config, text, random):
    tower, stated = config["vision_config"], config["text_config"]
    width, head = stated["hidden_size"], stated["head_dim"]
    text = {name: value - (value.ndim == 1) for name, value in text.items()}  # its norms add 1
    norms = {"self_attn.q_norm": head, "self_attn.k_norm": head}
    norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
    for layer in range(stated["num_hidden_layers"]):
        text |= {f"model.layers.{layer}.{name}.weight": random(size) for name, size in norms.items()}
    return (
        {f"language_model.{name}": value for name, value in text.items()}
        | _siglip("vision_tower.vision_model.", tower, random)
        | {"multi_modal_projector.mm_soft_emb_norm.weight": random(tower["hidden_size"])}
        | {"multi_modal_projector.mm_input_projection_weight": random(tower["hidden_size"], width)}
    )


def _mistral3(config, text, random):
    tower, out = config["vision_config"], config["text_config"]["hidden_size"]
    width, inner, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    shapes = {"vision_tower.patch_conv": (width, 3, patch, patch), "vision_tower.ln_pre": (width,)}
    for layer in range(tower["num_hidden_layers"]):
        parts = {f"attention.{part}_proj": (width, width) for part in "qkvo"}
        parts |= {"attention_norm": (width,), "ffn_norm": (width,), "feed_forward.down_proj": (width, inner)}
        parts |= {"feed_forward.gate_proj": (inner, width), "feed_forward.up_proj": (inner, width)}
        shapes |= {f"vision_tower.transformer.layers.{layer}.{name}": x for name, x in parts.items()}
    parts = {"norm": (width,), "linear_1": (out, width), "linear_2": (out, out)}
    parts["patch_merger.merging_layer"] = (width, width * config["spatial_merge_size"] ** 2)
    shapes |= {f"multi_modal_projector.{name}": shape for name, shape in parts.items()}
    tensors = {f"{name}.weight": random(*shape, around=len(shape) == 1) for name, shape in shapes.items()}
    if config.get("multimodal_projector_bias"):
        tensors |= {f"multi_modal_projector.linear_{number}.bias": random(out) for number in (1, 2)}
    return {f"language_model.{name}": value for name, value in text.items()} | tensors


_TENSORS = {"idefics3": _idefics3, "gemma3": _gemma3, "mistral3": _mistral3}


def drawn(seed, width=60, height=40):
    """Rectangles of random colours."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), tuple(rng.integers(0, 256, 3).tolist()))
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(rng.integers(0, side, 2).tolist()) for side in image.size)
        ImageDraw.Draw(image).rectangle((left, top, right, bottom), tuple(rng.integers(0, 256, 3).tolist()))
    return image


def picture_rows(vision, *images):
    """The projector's outputs for these pictures, side by side, with all their tiles end to end."""
    tower = CpuBackend(vision.tower, Capacity(vision.most_patches, 0), threads=1)
    tower.add_pages(pages_for(vision.most_patches))
    projector = CpuBackend(vision.projector, Capacity(vision.most_patches // vision.merge, 0), threads=1)
    rows = []
    for segment in (segment for image in images for segment in vision.tiles(image)):
        merged = vision.merged(tower.run([segment]).named, len(segment.tokens))
        named = projector.run([merged]).named
        rows.append(np.hstack([named[name][: len(merged.tokens)] for name in vision.projector.outputs]))
    return np.concatenate(rows)


def prefilled(plan, vision, text, images, room=0):
    """A backend that has read a prompt with pictures, that segment, and the last token's logits."""
    tokens, placed = vision.encode(text, [image.size for image in images])
    runs, rows = [run for picture in placed for run in picture.runs], picture_rows(vision, *images)
    ends = np.cumsum([stop - start for start, stop in runs])
    stand_ins = [(start, part) for (start, _), part in zip(runs, np.split(rows, ends[:-1]), strict=True)]
    backend, pages = CpuBackend(plan, Capacity(len(tokens), 1), threads=1), pages_for(len(tokens) + room)
    backend.add_pages(pages)
    spans = runs if vision.bidirectional else ()
    segment = Segment(tokens, 0, list(range(pages)), [], 1, spans=spans, stand_ins=stand_ins)
    return backend, segment, backend.run([segment]).whole[0].copy()


def last_logits(plan, vision, text, images):
    return prefilled(plan, vision, text, images)[-1]


def their_processor(folder):
    import transformers

    if "Pixtral" not in Path(folder, "processor_config.json").read_text(encoding="utf-8"):
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    # It imports one function from a module that needs torchvision. The module for Pillow has the same one.
    package = "transformers.models.pixtral"
    pillow = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pillow)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor.from_pretrained(
        folder, backend="pil"
    )


def their_inputs(processor, text, images, **settings):
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **settings)
