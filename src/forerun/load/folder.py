"""A folder as transformers saves it.

Its token ids are those of transformers' `PreTrainedTokenizerFast`. `AutoTokenizer` can differ, since some
classes replace the file's splitting rules: for SmolLM2, version 5 drops the rule for digits.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from forerun.errors import ForerunError
from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.pipeline import Pipeline
from forerun.load.quantization import unpacker
from forerun.load.safetensors import Renames, read_tensors
from forerun.load.template import stated_template
from forerun.load.text import one_line, read_file, read_json
from forerun.load.tokenizer import Tokenizer
from forerun.load.tokenizer_library import TOKEN_FLAGS, added_tokens, parse
from forerun.plan.weights import Weight, decode

MODELOPT = "hf_quant_config.json"  # NVIDIA's checkpoints may have this in place of a quantization_config
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # how a picture is prepared

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The language model's config."""
    path = folder / "config.json"
    if not path.exists():
        inside = sorted(folder.glob("*.gguf"))
        fix = f"name the file itself, such as {inside[0]}" if inside else "give a model's folder"
        raise ForerunError(f"{name} has no config.json; {fix}")
    config = read_json(path)
    if not config.get("quantization_config") and (folder / MODELOPT).exists():
        config["quantization_config"] = read_json(folder / MODELOPT) | {"quant_method": "modelopt"}
    return text_config(config, path)


def open_folder(folder: Path, name: str, renamed: Renames, pipeline: Pipeline | None = None) -> Checkpoint:
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    outer, config = read_json(config_path), read_config(folder, name)
    tensors = read_tensors(folder, renamed, config.get("quantization_config"))
    _settle_tie(config, tensors)
    generation = _optional_json(generation_path)
    settings = _optional_json(folder / "special_tokens_map.json")
    settings |= _optional_json(folder / "tokenizer_config.json")
    tokenizer = _tokenizer(folder / "tokenizer.json", settings, pipeline)
    ends = {*_ids(outer, config_path), *_ids(config, config_path), tokenizer.named_id("eos_token")}
    ends.update(_ids(generation, generation_path))
    return Checkpoint(
        name=name,
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=_template(folder, settings),
        response_template=stated if isinstance(stated := settings.get("response_template"), dict) else None,
        end_tokens=frozenset(token for token in ends if token is not None and token >= 0),
        sampling_defaults=_sampling_defaults(generation, generation_path),
        suppressed=tuple(_ids(generation, generation_path, "suppress_tokens")),
        folder=folder,
        pipeline=pipeline,
    )


def _settle_tie(config: dict[str, Any], tensors: dict[str, Weight]) -> None:
    """As in transformers, a head that differs is used whatever the config says; a tie keeps either name."""
    table, head = tensors.get(EMBEDDING), tensors.get(LM_HEAD)
    if head and table and not _look_equal(table, head):
        config["tie_word_embeddings"] = False
    elif head and not table and config.get("tie_word_embeddings"):
        tensors[EMBEDDING] = replace(tensors.pop(LM_HEAD), name=EMBEDDING)


def _look_equal(a: Weight, b: Weight) -> bool:
    """A few rows tell, since training moves every row of a head."""

    def sample(x: Weight) -> list[bytes]:
        return [decode(x.read(row, row + 1), x.stored).tobytes() for row in range(0, x.rows, x.rows // 8 + 1)]

    return a.shape == b.shape and sample(a) == sample(b)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def config_section(config: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ForerunError(f"{path}: {key} must be a JSON object")
    return dict(section)


def text_config(outer: dict[str, Any], path: Path) -> dict[str, Any]:
    """The language model's own config, with rope's old and new spellings as one."""
    config = config_section(outer, "text_config", path) or dict(outer)
    for key in ("tie_word_embeddings", "quantization_config", "vision_config"):
        if key in outer and not config.get(key):
            config[key] = outer[key]
    if quantization := config_section(config, "quantization_config", path):
        unpacker(quantization, str(path))  # to refuse what it lacks before the weights are downloaded
    if isinstance(kinds := config.get("layers_block_type"), list):  # which then stands for their number
        config["num_hidden_layers"] = len(kinds)
    rope = config_section(config, "rope_parameters", path)
    if "full_attention" in rope:  # it differs by the kind of layer
        config["local_rope_parameters"] = config_section(rope, "sliding_attention", path)
        rope = config_section(rope, "full_attention", path)
    config_section(config, "local_rope_parameters", path)  # our own key, which a file may also state
    scaling = config_section(config, "rope_scaling", path)
    rope_type = next(
        (part[key] for part in (scaling, rope) for key in ("rope_type", "type") if part.get(key)), "default"
    )
    theta = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
    rope = {**theta, **rope, **scaling, "rope_type": rope_type}
    rope.pop("type", None)
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    config.pop("rope_theta", None)
    config.pop("rope_scaling", None)
    return config | {"rope_parameters": rope}


def _ids(config: dict[str, Any], path: Path, key: str = "eos_token_id") -> list[int]:
    stated = config.get(key)
    ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in ids):
        raise ForerunError(f"{path}: {key} must be an integer or a list of integers")
    return ids


def _sampling_defaults(generation: dict[str, Any], path: Path) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for theirs, ours in _SAMPLING.items():
        value = generation.get(theirs)
        if value is None:
            continue
        if type(value) not in (int, float) or not -math.inf < value < math.inf:
            raise ForerunError(f"{path}: {theirs} must be a number, not {value!r}")
        defaults[ours] = max(int(value), 0) if ours == "top_k" else value
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _tokenizer(path: Path, settings: dict[str, Any], pipeline: Pipeline | None) -> Tokenizer:
    if not path.exists():
        raise ForerunError(f"{path} is missing; save the tokenizer with transformers, which writes it")
    backend = parse(read_file(path), str(path))
    try:
        named = _add_configured_tokens(backend, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ForerunError(
            f"{path.with_name('tokenizer_config.json')} has a malformed token: {one_line(error)}"
        ) from error
    if pipeline and pipeline.lower_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])
    return Tokenizer(backend, named, str(path), writes=pipeline is None)


def _add_configured_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Add the tokens that only tokenizer_config.json lists. Returns those that have roles."""
    known = {token.content for token in added_tokens(backend)}
    listed = settings.get("added_tokens_decoder") or {}
    for entry in (listed[key] for key in sorted(listed, key=int)):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
            known.add(entry["content"])

    named = {role: _spelling(settings[role]) for role in _ROLES if settings.get(role)}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named |= {role: _spelling(token) for role, token in extra.items()}
        extra = []
    specials = (*named.values(), *map(_spelling, extra))
    backend.add_special_tokens([token for token in specials if token not in known])
    return named


def _spelling(token: Any) -> str:
    return token if isinstance(token, str) else str(token["content"])


def read_processor(folder: Path) -> dict[str, Any]:
    """The processor's settings, with those of its part for pictures among them."""
    older, newer = (_optional_json(folder / file) for file in PROCESSOR_FILES)
    own = config_section(newer, "image_processor", folder / PROCESSOR_FILES[1])
    return older | own | {key: value for key, value in newer.items() if not isinstance(value, dict)}


def read_template(folder: Path) -> str | None:
    return _template(folder, _optional_json(folder / "tokenizer_config.json"))


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_file(folder / "chat_template.jinja") or None
    stated = settings.get("chat_template") or _optional_json(folder / "chat_template.json").get(
        "chat_template"
    )
    return stated_template(stated, folder)
