"""Tiny assistants for Gemma 4, made and run by transformers' own classes.

`converted/assistants` holds one as llama.cpp's converter wrote it. To write it again, from a folder of
llama.cpp's source:

    PYTHONPATH=tests python -m assistants CHECKOUT
"""

import json
import sys
import tempfile
from pathlib import Path

import families
import numpy as np
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

CONVERTED = Path(__file__).parent / "converted" / "assistants" / "gemma4_unified_text.gguf"
_SHARED = ("sliding_window", "rope_parameters", "attention_k_eq_v", "vocab_size")


def build(target, centroids=0, **overrides):
    """An assistant for this torch model. It is narrower, and has another number of heads."""
    own = target.config.to_dict()
    local, wide = (target.config.per_layer_config[i] for i in (0, own["num_hidden_layers"] - 1))
    text = {key: own[key] for key in _SHARED} | {
        "model_type": own["model_type"],
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": local.num_key_value_heads,
        "num_global_key_value_heads": wide.num_key_value_heads,
        "head_dim": local.head_dim,
        "global_head_dim": wide.head_dim,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    config = AutoConfig.for_model(
        own["model_type"].replace("text", "assistant"),
        text_config=text | overrides,
        backbone_hidden_size=own["hidden_size"],
        use_ordered_embeddings=bool(centroids),
        num_centroids=centroids or 1,
        centroid_intermediate_top_k=2,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    if centroids:
        order = np.random.default_rng(0).permutation(tiny.VOCAB_SIZE)
        model.masked_embedding.token_ordering.copy_(torch.from_numpy(order))
    return families._randomized(model, seed=3, zero_centred=False)


def saved(folder, target, assistant):
    return families.save(target, folder / "target"), families.save(assistant, folder / "assistant")


def read(target, tokens):
    """The target's last hidden states, and the keys and values that it shares, rounded as a cache's are."""
    out = target.model(tokens, use_cache=False, return_shared_kv_states=True)
    shared = {kind: [x.half().float() for x in pair] for kind, pair in out.shared_kv_states.items()}
    return out.last_hidden_state, shared


def follow(target, assistant, reading, cached, tokens):
    """The logits after each of `tokens`, [texts, depth], the first of which follows `cached` others.

    The loop is that of transformers' candidate generator. The sliding layers see one window of keys.
    """
    states, shared = reading
    first = {"full_attention": 0, "sliding_attention": max(cached - target.config.sliding_window, 0)}
    seen = {kind: [x[:, :, first[kind] : cached] for x in pair] for kind, pair in shared.items()}
    hidden, logits = states[:, cached - 1 : cached], []
    for token in tokens.split(1, dim=1):
        both = torch.cat([target.get_input_embeddings()(token), hidden], -1)
        out = assistant(inputs_embeds=both, position_ids=torch.tensor([[cached]]), shared_kv_states=seen)
        hidden = out.last_hidden_state
        logits.append(out.logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def logits_along(target, assistant, text, path):
    """After the text's last token, which the target has not read, and then after each guess of the path."""
    reading = read(target, torch.tensor([text[:-1]]))
    return follow(target, assistant, reading, len(text) - 1, torch.tensor([[text[-1], *path]]))[0].numpy()


if __name__ == "__main__":
    from converted.write import convert

    with tempfile.TemporaryDirectory() as folder:
        path = families.save(build(families.build(CONVERTED.stem), centroids=9), folder) / "config.json"
        config = json.loads(path.read_text())
        config["text_config"] |= {"moe_intermediate_size": None}  # as published, and as the converter needs
        path.write_text(json.dumps(config))
        CONVERTED.parent.mkdir(exist_ok=True)
        convert(sys.argv[1], folder, str(CONVERTED))
