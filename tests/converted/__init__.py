"""Tiny random models as llama.cpp's own converter and quantizer wrote them. `write.py` makes the files.

Beside each NAME.gguf, NAME.npz holds the logits that transformers and llama.cpp gave for the rows in ROWS.
"""

from pathlib import Path

import families
import gguf
import numpy as np
from families import YARN

FOLDER = Path(__file__).parent
ROWS = [0, 20, 40, 69, 70, 71, 73, 75]  # of both chunks of prefill, decoding, the tree, and what follows it

_SQUARE = {"linear_key_head_dim": 32, "mtp": True}  # llama.cpp's state is square
_NGRAMS = {"linear_key_head_dim": 32, "ple_embed_dim": 64, "heads_per_ngram": 2}  # as wide as the model
_LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": {"rope_type": "default"},
}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_UNCONVERTED = ("bitnet", "qwen4_moe_text", "qwen4_text")  # the converter lacks the last two
# A name, its family, and what differs from that family's usual config.
CASES = {family: (family, {}) for family in families.FAMILIES if family not in _UNCONVERTED} | {
    "mistral": ("mistral", {"sliding_window": None}),  # the converter drops it
    "qwen3": ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.8782488562869419}}),  # as R1-0528's
    "qwen3_5_text": ("qwen3_5_text", _SQUARE),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _SQUARE),
    "qwen4_exp_text": ("qwen4_exp_text", _NGRAMS),
    "gemma3_text": ("gemma3_text", {"rope_parameters": _LINEAR, "sliding_window_pattern": 6}),
    "gemma4_experts": ("gemma4_text", GEMMA_EXPERTS),
    "granite4_dense": ("granitemoehybrid", _NO_EXPERTS),
    "granite4_attention": (
        "granitemoehybrid",
        _NO_EXPERTS | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "ME*ME", "moe_latent_size": 32}),
    "nemotron_h_dense": ("nemotron_h", {"hybrid_override_pattern": "M-*M-"}),
    "phi3": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "sliding_window": None},
    ),
}
HEADS = FOLDER / "heads"  # side files for some of these models, by `write_heads.py`
MTP_FILES = ["glm4_moe_lite", "nemotron_h", "qwen3_5_moe_text", "qwen4_exp_text"]
EAGLE = {"norm_before_fc": True, "norm_before_residual": True}
_QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
_MERGES = {  # as llama.cpp loads them, by architecture
    "qwen35": {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    | _QKV,
    "qwen35moe": {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")} | _QKV,
}
MERGED = ["mistral", "qwen2", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gpt_oss", "nemotron_h"]


def merged(source, path):
    """The same model with the tensors that newer converters merge, by default or when asked."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    tensors = {x.name: (x.data, x.tensor_type) for x in reader.tensors}
    for block in range(reader.fields[f"{architecture}.block_count"].contents()):
        for whole, parts in _MERGES.get(architecture, _QKV).items():
            for kind, axis in (("weight", -2), ("bias", -1)):
                names = [f"blk.{block}.{part}.{kind}" for part in parts]
                if all(name in tensors for name in names):
                    data, types = zip(*map(tensors.pop, names), strict=True)
                    tensors[f"blk.{block}.{whole}.{kind}"] = np.concatenate(data, axis), types[0]
    assert len(tensors) < len(reader.tensors)
    return _written(path, reader.fields, tensors)


def with_its_head(name, path):
    """A model and its MTP side file as one, as the converter writes them by default."""
    model, head = gguf.GGUFReader(FOLDER / f"{name}.gguf"), gguf.GGUFReader(HEADS / f"mtp-{name}.gguf")
    tensors = {x.name: (x.data, x.tensor_type) for x in (*head.tensors, *model.tensors)}
    return _written(path, model.fields | head.fields, tensors)


def _written(path, fields, tensors):
    writer = gguf.GGUFWriter(path, fields["general.architecture"].contents())
    for key, field in fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
