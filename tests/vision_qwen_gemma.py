"""Tiny seeded Qwen3-VL, Qwen3.5 and Gemma 4 with their towers, made by transformers' own classes."""

import json
import math
from pathlib import Path

import families
import numpy as np
import tiny
from vision import drawn

_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_GEMMA_TOKENS = ["<|image|>", "<|image>", "<image|>"]
PICTURE = tiny.VOCAB_SIZE  # the id that stands for a row; those of the two markers follow
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}PLACEHOLDER{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_TEXT = {
    **{key: tiny.CONFIG[key] for key in tiny.CONFIG if key.startswith(("num_", "hidden_s", "intermediate"))},
    "head_dim": 32,
    "vocab_size": tiny.VOCAB_SIZE + 3,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "eos_token_id": tiny.EOS,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3], "mrope_interleaved": True}
_HYBRID = {
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_key_head_dim": 32,  # llama.cpp's state is square
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
# As in the published towers, neither heads nor MLPs have sizes that the kernels take.
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_QWEN = _TOWER | {"depth": 3, "num_heads": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
_GEMMA = _TOWER | {"num_hidden_layers": 2, "position_embedding_size": 840}
_SMALL = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "use_clipped_linears": True}
_LARGE = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "standardize": True}
_OWN_INPUTS = {"vocab_size_per_layer_input": _TEXT["vocab_size"]}
_BIDIRECTIONAL = families.FAMILIES["gemma4_unified_text"] | {"use_bidirectional_attention": "vision"}

# A name, its model_type, and the configs of its text half and of its tower.
CASES = {
    "qwen3_vl": (
        "qwen3_vl",
        {"rope_parameters": _ROPE, "num_hidden_layers": 3},
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _EXPERTS | {"rope_parameters": _ROPE},
        _QWEN | {"deepstack_visual_indexes": [1]},
    ),
    "qwen3_5": ("qwen3_5", families.FAMILIES["qwen3_5_text"] | _HYBRID, _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", families.FAMILIES["qwen3_5_moe_text"] | _HYBRID, _QWEN),
    "gemma4_small": ("gemma4", families.FAMILIES["gemma4_text"] | _OWN_INPUTS, _GEMMA | _SMALL),  # as E2B
    "gemma4_large": (
        "gemma4",
        _BIDIRECTIONAL | {"hidden_size_per_layer_input": 0},
        _GEMMA | _LARGE,
    ),  # as 31B
    "gemma4_unified": (
        "gemma4_unified",
        _BIDIRECTIONAL,
        {"patch_size": 8, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 280},
    ),
}
CONVERTED_PROMPT = "hello there {} and then what"
EVERY = 7  # of a picture's rows, the converted files' records keep one in so many


def is_qwen(name):
    return name.startswith("qwen")


def placeholder(name):
    """What the chat template writes for a picture."""
    return "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen(name) else "<|image|>"


def processor_settings(name):
    """Qwen makes a row of 8 by 8 pixels, and from 4 to 64 rows of a picture. Gemma makes up to 70."""
    patch = {"patch_size": CASES[name][2]["patch_size"]}
    if not is_qwen(name):
        return patch | {"max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    size = {"shortest_edge": 4 * 64, "longest_edge": 64 * 64}
    return patch | {
        "size": size,
        "merge_size": 2,
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
    }


def converted_picture(name):
    """Of a size that no processor changes, since llama.cpp picks its sizes in its own way."""
    step = CASES[name][2]["patch_size"] * (2 if is_qwen(name) else 3)
    return drawn(0, 11 * step, 7 * step) if is_qwen(name) else drawn(0, 20 * step, 14 * step)


def build(name, seed=0, tower=(), outer=(), **text):
    """The torch model, in f32, whose every weight bf16 holds exactly."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, own_text, own_tower = CASES[name]
    markers = (
        ("vision_start_token_id", "vision_end_token_id")
        if is_qwen(name)
        else ("boi_token_id", "eoi_token_id")
    )
    config = AutoConfig.for_model(
        kind,
        text_config=json.loads(json.dumps(_TEXT | own_text | text)),  # transformers alters it
        vision_config=own_tower | dict(tower),
        **dict(outer),
        **dict(zip(("image_token_id", *markers), range(PICTURE, PICTURE + 3), strict=True)),
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, attn_implementation="eager")
    rng = np.random.default_rng(seed)
    for key, parameter in model.state_dict(keep_vars=True).items():
        if key != "lm_head.weight" or not config.tie_word_embeddings:
            centred = "qwen3_5" in name and "visual" not in key and "linear_attn" not in key
            parameter.data.copy_(torch.tensor(_random(rng, key, tuple(parameter.shape), centred)).bfloat16())
    return model.eval()


def _random(rng, key, shape, zero_centred):
    if key.endswith(("_min", "_max")):  # near enough to bind
        return rng.uniform(1, 2) * (1 if key.endswith("_max") else -1)
    if key.endswith("bias"):
        return rng.normal(0, 0.3, shape)
    if key.endswith("A_log"):
        return rng.uniform(-4, 0, shape)
    if len(shape) == 1:  # Gemma does not scale its scores, and large ones would show the cache's rounding
        return (rng.uniform(0.5, 1.5, shape) - zero_centred) * (0.5 if "q_norm" in key else 1)
    inputs = math.prod(shape[1:]) if len(shape) > 3 else shape[-1]
    return rng.normal(0, (2.4 if "embed_tokens" in key or "lm_head" in key else 1) / math.sqrt(inputs), shape)


def save(name, model, path, pixels=(), as_published=True):
    """`pixels` goes into the processor's config."""
    path, tokenizer = families.save(model, path), tiny.build_tokenizer()
    if as_published and name == "qwen3_vl_moe":
        tensors = {key: x.swapaxes(1, 2) if ".experts." in key else x for key, x in tiny.read_tensors(path)}
        tiny.write_safetensors(path / "model.safetensors", tensors)
    tokenizer.add_special_tokens(_QWEN_TOKENS if is_qwen(name) else _GEMMA_TOKENS)
    tokenizer.save(str(path / "tokenizer.json"))
    settings = json.loads((path / "tokenizer_config.json").read_text(encoding="utf-8"))
    settings["chat_template"] = _TEMPLATE.replace("PLACEHOLDER", placeholder(name))
    documents, stated = {"tokenizer_config.json": settings}, processor_settings(name) | dict(pixels)
    if is_qwen(name):
        documents["preprocessor_config.json"] = stated
    else:
        settings["extra_special_tokens"] = dict(
            zip(("image_token", "boi_token", "eoi_token"), _GEMMA_TOKENS, strict=True)
        )
        documents["processor_config.json"] = {"image_processor": stated}
    for file, document in documents.items():
        (path / file).write_text(json.dumps(document), encoding="utf-8")
    return path


def write(name, path, *, seed=0, pixels=(), **settings):
    return save(name, build(name, seed, **settings), Path(path), pixels)


def their_inputs(name, folder, text, images, **pixels):
    """What transformers' processor makes of a template's output and its pictures.

    The whole processors, and the 12B's for pictures, need torchvision. So the parts are put together here,
    and the 12B takes Gemma 4's Pillow processor with patches as large as its own.
    """
    import torch
    import transformers
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
    from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

    settings = processor_settings(name) | pixels
    if name == "gemma4_unified":
        settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    own = (Qwen2VLImageProcessorPil if is_qwen(name) else Gemma4ImageProcessorPil)(**settings)
    inputs = dict(own(images, return_tensors="pt"))

    whole = object.__new__(Qwen3VLProcessor if is_qwen(name) else Gemma4Processor)
    whole.image_processor = own
    whole.image_token, whole.boi_token, whole.eoi_token = _QWEN_TOKENS if is_qwen(name) else _GEMMA_TOKENS
    first, *others = text.split(whole.image_token)
    text = first + "".join(whole.replace_image_token(inputs, i) + after for i, after in enumerate(others))
    ids = torch.tensor([transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)])
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == PICTURE).int()}
