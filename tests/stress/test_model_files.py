"""A checkpoint with a few wrong values answers a chat or is refused in one line, whatever its family."""

import json
import math
import shutil
from contextlib import contextmanager
from functools import cache

import converted
import converter
import families
import pytest
import tiny
from stress import gguf_bytes
from stress.mutation import answered_or_refused, fuzz, mutated

from forerun import LLM, ForerunError, SamplingParams

# Qwen4's other two have no GGUF file, and the same code.
FAMILIES = ["llama", *(x for x in families.FAMILIES if x not in ("qwen4_moe_text", "qwen4_text"))]
each_family = pytest.mark.parametrize("family", FAMILIES)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32}
YARN |= {"beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.5, "attention_factor": 1.1, "truncate": False}
LLAMA3 = {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
CONFIG = {
    "rope_scaling": YARN,
    "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "partial_rotary_factor": 1.0},
    "rope_theta": 1e4,
    "rope_local_base_freq": 1e4,
    "local_rope_parameters": {"rope_theta": 1e4},
    "text_config": tiny.CONFIG,
    "quantization_config": {
        "quant_method": "bitnet",
        "quantization_mode": "online",
        "linear_class": "autobitlinear",
        "modules_to_not_convert": ["lm_head"],
    },
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "mlp_only_layers": [0],
    "decoder_sparse_step": 1,
    "mtp_num_hidden_layers": 1,
    "eos_token_id": [0, 2],
}
GENERATION = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
GENERATION |= {"do_sample": True, "eos_token_id": [0, 2]}
TOKEN = {"content": "<x>", "lstrip": False, "normalized": True, "special": True}
SETTINGS = {
    "added_tokens_decoder": {"279": TOKEN, "280": TOKEN | {"content": "<y>", "special": False}},
    "additional_special_tokens": ["<x>", TOKEN],
    "extra_special_tokens": {"image_token": "<x>"},
    "pad_token": TOKEN,
    "chat_template": [{"name": "default", "template": tiny.TEMPLATE}],
}
BPE = json.loads(tiny.build_tokenizer().to_str())["model"]
TOKENIZER = {
    "normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "},
    "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [],
        "special_tokens": {"bos": {"id": "bos", "ids": [1], "tokens": ["bos"]}},
    },
}
OWN_KEYS = {
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False, True],
    "attention.recurrent_layers": [True, False] * 2,
    "attention.head_count_kv": [0, 2] * 2,
    "expert_count": 2,
    "hidden_activation": "relu2",
    "nextn_predict_layers": 1,
    "rope.scale_linear": 2.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 2.0,
    "rope.scaling.other\n": 1,
}
GENERAL_KEYS = {
    "general.alignment": 32,
    "general.sampling.temp": 0.7,
    "general.sampling.top_k": 20,
    "general.sampling.top_p": 0.9,
    "general.sampling.min_p": 0.1,
    "general.sampling.penalty_repeat": 1.1,
    "split.count": 2,
}
VOCABULARY_KEYS = {"add_bos_token": True, "add_eos_token": True, "add_space_prefix": False}
VOCABULARY_KEYS |= {"eos_token_ids": [0, 2], "eot_token_id": 0, "unknown_token_id": 0, "pre": "tekken"}
VOCABULARY_KEYS |= {"suppress_tokens": [7, 8]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each also holds itself as model.gguf."""

    @cache
    def folder(family):
        path = families.write(family, tmp_path_factory.mktemp(family), mtp=family == families.HYBRID)
        if family in ("llama", "bitnet", families.HYBRID):
            converter.convert(path, path / "model.gguf", "Q8_0")
        else:
            shutil.copy(converted.FOLDER / f"{family}.gguf", path / "model.gguf")
        (path / "generation_config.json").write_text(json.dumps(GENERATION))
        return path

    return folder


def use(model, draft="off"):
    llm = LLM(model, threads=1, draft=draft, draft_rows=None if draft == "off" else 2)
    params = SamplingParams(max_tokens=3, seed=1, logprobs=1)
    for output in llm.generate("the é", params), llm.chat([{"role": "user", "content": "hello <|"}], params):
        assert len(output.token_ids) <= 3
        assert all(-math.inf < entry.logprob <= 1e-5 for entry in output.logprobs)


def draft_of(family):
    return "mtp" if family == families.HYBRID else "off"


@contextmanager
def holding(path, data):
    clean = path.read_bytes()
    path.write_bytes(data)
    try:
        with answered_or_refused():
            yield
    finally:
        path.write_bytes(clean)


def edited_json(path, random, extras=None):
    return holding(path, json.dumps(mutated(json.loads(path.read_bytes()), random, extras)).encode())


def edited_safetensors(path, random):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    table = mutated(json.loads(data[8:end]), random)
    if random.random() < 0.3:  # sizes that agree, so that only the shape is wrong
        shape = random.choice([[], [0], [2**62, 0], [0, 2**40], [1], [1, 1, 1], [32, 1], [2, 32]])
        name = random.choice([*table, "lm_head.weight", "d2t", "model.norm.weight_scale"])
        table[name] = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * math.prod(shape)]}
    header = json.dumps(table).encode()
    return holding(path, len(header).to_bytes(8, "little") + header + data[end:])


def edited_gguf(path, random, prefix="", extras=None, base=None):
    """Edits the keys that start with `prefix`, after those of `base` are put in."""
    values, table, data = gguf_bytes.taken_apart(path)
    values |= base or {}
    chosen = {key: values.pop(key) for key in list(values) if key.startswith(prefix)}
    return holding(path, gguf_bytes.header(values | mutated(chosen, random, extras), table) + data)


def prefixed(prefix, values):
    return {prefix + key: value for key, value in values.items()}


def hadamard_keys(path):
    names = [name for name in gguf_bytes.taken_apart(path)[1] if "ffn_down" in name or "ssm_out" in name]
    stated = {
        "version": 1,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
    }
    stated |= {"block_size": 32, "sign_mode": "explicit", "sign_widths": [64, 96, 192]}
    stated |= {"sign_values": [1, -1] * 176, "weight_names": names, "gdn_v_grouped": True}
    return prefixed("prism.hadamard.", stated | {"inverse_weight_names": ["token_embd.weight"]})


def sentencepiece_keys():
    tokens = ["<unk>", *tiny.CONTROLS[1:], *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "he", "▁t"]
    kinds = [2, 3, 3, *[6] * 256, *[1] * 6]
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [-1.0] * len(tokens)}
    return prefixed("tokenizer.ggml.", keys)


@each_family
def test_the_files_run_before_they_are_edited(folders, family, tmp_path):
    use(folders(family), draft_of(family))
    values, table, data = gguf_bytes.taken_apart(folders(family) / "model.gguf")
    values |= hadamard_keys(folders(family) / "model.gguf") if family == families.HYBRID else {}
    values |= sentencepiece_keys() if family == "llama" else {}
    (tmp_path / "copy.gguf").write_bytes(gguf_bytes.header(values, table) + data)
    use(tmp_path / "copy.gguf", draft_of(family))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config", {"rope_scaling": {"type": "linear", "factor": 5e-324}}, "out of range"),
        ("config", {"local_rope_parameters": 1}, "JSON object"),
        ("tokenizer", {"version": "\x1b"}, "not a valid tokenizer"),
        ("tokenizer", {"model": BPE | {"continuing_subword_prefix": "too long"}}, "not a valid tokenizer"),
        (
            "tokenizer",
            {"post_processor": TOKENIZER["post_processor"] | {"special_tokens": {}}},
            "cannot encode",
        ),
        ("tokenizer_config", {"extra_special_tokens": [chr(0x20000 + n) for n in range(1200)]}, "start with"),
    ],
)
def test_faults_that_were_found_stay_refused(folders, name, changes, cause):
    path = folders("llama") / f"{name}.json"
    with holding(path, json.dumps(json.loads(path.read_bytes()) | changes).encode()):
        with pytest.raises(ForerunError, match=cause) as refusal:
            use(folders("llama"))
        raise refusal.value


def test_a_tokenizer_with_tags_and_no_control_token_chats(tmp_path):
    path = tiny.write_folder(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace('"special": true', '"special": false'), "utf-8")
    use(tmp_path)


@each_family
@fuzz(0.15)
def test_a_config(folders, family, random):
    with edited_json(folders(family) / "config.json", random, CONFIG):
        use(folders(family), draft_of(family))


@pytest.mark.parametrize(
    ("name", "extras"),
    [("generation_config", None), ("tokenizer_config", SETTINGS), ("tokenizer", TOKENIZER)],
    ids=["generation", "settings", "tokenizer"],
)
@fuzz(0.4)
def test_the_files_beside_it_of_a_target_or_a_draft(folders, name, extras, random):
    with edited_json(folders("llama") / f"{name}.json", random, extras):
        use(*random.choice([[folders("llama")]] * 3 + [[folders("qwen2"), folders("llama")]]))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", families.HYBRID])
@fuzz(0.15)
def test_a_safetensors_table(folders, family, random):
    with edited_safetensors(folders(family) / "model.safetensors", random):
        use(folders(family), draft_of(family))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("sharded"), shards=2)


@fuzz(0.3)
def test_an_index_of_shards(sharded, random):
    with edited_json(sharded / "model.safetensors.index.json", random):
        use(sharded)


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return families.write_eagle(tmp_path_factory.mktemp("eagle"))


@fuzz(0.3)
def test_an_eagle_head(folders, eagle, random):
    extras = {"transformer_layer_config": tiny.CONFIG, "target_hidden_size": 64, "rope_scaling": YARN}
    extras |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]}}
    config, weights = eagle / "config.json", eagle / "model.safetensors"
    with (
        edited_json(config, random, extras) if random.random() < 0.7 else edited_safetensors(weights, random)
    ):
        use(folders("llama"), eagle)


@each_family
@fuzz(0.15)
def test_the_keys_of_a_gguf_file(folders, family, random):
    path = folders(family) / "model.gguf"
    own = gguf_bytes.taken_apart(path)[0]["general.architecture"] + "."
    prefix, extras = random.choice([(own, prefixed(own, OWN_KEYS))] * 3 + [("general.", GENERAL_KEYS)])
    with edited_gguf(path, random, prefix, extras):
        use(path, draft_of(family))


@pytest.mark.parametrize("base", [{}, sentencepiece_keys()], ids=["bytes", "sentencepiece"])
@fuzz(0.3)
def test_a_gguf_vocabulary(folders, base, random):
    path = folders("llama") / "model.gguf"
    with edited_gguf(path, random, "tokenizer.", prefixed("tokenizer.ggml.", VOCABULARY_KEYS), base):
        use(path)


@fuzz(0.3)
def test_hadamard_metadata(folders, random):
    path = folders(families.HYBRID) / "model.gguf"
    with edited_gguf(path, random, random.choice(["prism.", "prism.", "qwen35."]), base=hadamard_keys(path)):
        use(path, "mtp")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", families.HYBRID])
@fuzz(0.15)
def test_a_gguf_table(folders, family, random):
    path = folders(family) / "model.gguf"
    values, table, data = gguf_bytes.taken_apart(path)
    if random.random() < 0.3:
        table[random.choice(list(table))][1] = random.choice([*range(44), 142, 143])
    else:
        table = mutated(table, random)
    with holding(path, gguf_bytes.header(values, table) + data):
        use(path, draft_of(family))


@pytest.fixture(scope="module")
def parts(tmp_path_factory, tiny_folder):
    return sorted(
        tiny.write_gguf(tiny_folder, tmp_path_factory.mktemp("parts") / "a.gguf", parts=3).parent.iterdir()
    )


@fuzz(0.3)
def test_the_parts_of_a_split_file(parts, random):
    path = random.choice(parts)
    values, table, data = gguf_bytes.taken_apart(path)
    chosen = {key: values.pop(key) for key in list(values) if key.startswith("split.")}
    edited = gguf_bytes.header(values | mutated(chosen, random), table) + data
    with holding(path, edited if random.random() < 0.8 else random.choice(parts).read_bytes()):
        use(random.choice(parts))
