"""Holds every family to the tokens and log-probabilities of the first release, bit for bit.

That release saved the records in fixtures/released, and they are never rewritten. The models are drawn from
NumPy's frozen stream of integers, so no library's initialisation decides them. To save the records of new
cases, run this file with `tests` on PYTHONPATH, and give it the Python that has the release.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import converter
import numpy as np
import pytest
import tiny

RECORDS = Path(__file__).parent / "fixtures" / "released"
WIDTH, INNER, HEAD = 64, 96, 32
COMMON = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "vocab_size": tiny.VOCAB_SIZE,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}
CONFIGS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 72, "max_window_layers": 1},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "rope_parameters": COMMON["rope_parameters"] | {"partial_rotary_factor": 0.25},
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 100,
        "query_pre_attn_scalar": 20,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
        "tie_word_embeddings": True,
    },
    "bitnet": {
        "hidden_act": "relu2",
        "quantization_config": {
            "quant_method": "bitnet",
            "linear_class": "autobitlinear",
            "quantization_mode": "online",
        },
    },
}
# The family, the type of its GGUF file or "folder", and the flags that its record was saved with.
CASES = [
    ("llama", "folder", "--weights q4"),
    ("llama", "Q8_0", "--kv q8"),
    ("mistral", "folder", "--weights bf16 --kv q4"),
    ("mistral", "Q4_0", "--depth 600"),
    ("qwen2", "folder", "--kv q8-q4"),
    ("qwen2", "F16", ""),
    ("qwen3", "folder", "--weights bf16"),
    ("qwen3", "Q5_0", ""),
    ("qwen3_moe", "folder", "--weights q4"),
    ("qwen3_moe", "Q8_0", ""),
    ("qwen3_5_text", "folder", "--drafters mtp"),
    ("qwen3_5_text", "Q8_0", "--drafters mtp --recurrent-state f16 --kv q8"),
    ("gemma3_text", "folder", "--depth 1100"),
    ("gemma3_text", "Q4_0", "--kv q8"),
    ("bitnet", "folder", ""),
    ("bitnet", "BF16", ""),
]


def block_shapes(family, recurrent=False):
    norms = {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    mlp = {"gate_proj": (INNER, WIDTH), "up_proj": (INNER, WIDTH), "down_proj": (WIDTH, INNER)}
    if family == "qwen3_moe":
        expert = {"gate_proj": (32, WIDTH), "up_proj": (32, WIDTH), "down_proj": (WIDTH, 32)}
        mlp = {"gate": (6, WIDTH)} | {f"experts.{i}.{x}": expert[x] for i in range(6) for x in expert}
    matrices, vectors = {f"mlp.{name}": shape for name, shape in mlp.items()}, {}
    if recurrent:
        rows = {"qkv": 256, "z": 192, "a": 6, "b": 6}
        matrices |= {f"linear_attn.in_proj_{x}": (rows[x], WIDTH) for x in rows}
        matrices |= {"linear_attn.conv1d": (256, 1, 4), "linear_attn.out_proj": (WIDTH, 192)}
        norms["linear_attn.norm"] = 32
        vectors = {"linear_attn.A_log": (6,), "linear_attn.dt_bias": (6,)}
    else:
        rows = {"q": (8 if family == "qwen3_5_text" else 4) * HEAD, "k": 2 * HEAD, "v": 2 * HEAD}
        matrices |= {f"self_attn.{x}_proj": (rows[x], WIDTH) for x in rows}
        matrices["self_attn.o_proj"] = (WIDTH, 4 * HEAD)
        if family == "qwen2":
            vectors = {f"self_attn.{x}_proj.bias": (rows[x],) for x in rows}
        if family.startswith(("qwen3", "gemma3")):
            norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": WIDTH, "post_feedforward_layernorm": WIDTH}
    if family == "bitnet":
        norms |= {"self_attn.attn_sub_norm": 4 * HEAD, "mlp.ffn_sub_norm": INNER}
    weights = matrices | {name: (size,) for name, size in norms.items()}
    return vectors | {f"{name}.weight": shape for name, shape in weights.items()}


def model_shapes(family, config):
    shapes = {"model.embed_tokens.weight": (tiny.VOCAB_SIZE, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (tiny.VOCAB_SIZE, WIDTH)
    for number, kind in enumerate(config.get("layer_types", [None] * config["num_hidden_layers"])):
        block = block_shapes(family, recurrent=kind == "linear_attention")
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in block.items()}
    if family == "qwen3_5_text":
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in block_shapes(family).items()}
        shapes |= {
            f"mtp.{x}.weight": (WIDTH,) for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes["mtp.fc.weight"] = (WIDTH, 2 * WIDTH)
    return shapes


def write_model(folder, family, kind):
    config = COMMON | CONFIGS[family] | {"model_type": family}
    rng, tensors = np.random.RandomState(0), {}
    for name, shape in sorted(model_shapes(family, config).items()):
        noise = rng.randint(-1000, 1001, shape, np.int32) / 1000
        if len(shape) > 1:
            tensors[name] = noise * math.sqrt(3 / shape[-1])
        else:
            tensors[name] = noise / 2 + ("norm" in name) - 3 * name.endswith("A_log")
    tiny.write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tiny.write_tokenizer(folder)

    def rounded_rates(tensors, metadata):
        """The last bit of NumPy's exp depends on the CPU."""
        tensors |= {name: x.astype(np.float16) for name, x in tensors.items() if name.endswith("ssm_a")}

    return (
        folder if kind == "folder" else converter.convert(folder, folder / "m.gguf", kind, edit=rounded_rates)
    )


def record_of(family, kind):
    return RECORDS / f"{family}-{kind.lower()}.json"


def bench(python, model, *flags):
    command = [python, "-m", "forerun", "bench", model, "--threads", "1", "--json", *flags]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(("family", "kind"), [case[:2] for case in CASES])
def test_a_family_gives_the_bits_of_its_release(tmp_path, family, kind):
    done = bench(sys.executable, write_model(tmp_path, family, kind), "--gate", record_of(family, kind))
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["changed"] != "results", report["fault"]  # drafting may have been retuned since
    assert (report["bound"], report["answer_tokens"]) == (0, 24)


if __name__ == "__main__":
    for family, kind, stated in CASES:
        if not record_of(family, kind).exists():
            flags = {"--depth": "280", "--max-tokens": "6", "--drafters": "recycle", "--draft-rows": "3"}
            flags |= zip(stated.split()[::2], stated.split()[1::2], strict=True)
            with tempfile.TemporaryDirectory() as folder:
                model = write_model(Path(folder), family, kind)
                words = (word for pair in flags.items() for word in pair)
                done = bench(sys.argv[1], model, "--save", record_of(family, kind), *words)
            assert done.returncode == 0, done.stderr
