"""Writes the files in vision/ of Qwen3-VL, Qwen3.5 and Gemma 4 again, with what the two peers compute.

PYTHONPATH=tests python -m converted.write_qwen_gemma CHECKOUT PYTHON [NAME...]
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np
import vision_qwen_gemma as models
from models.replay_pictures import FOLLOWING, their_logits
from vision import CONVERTED

from converted.write import QUANTIZE, convert, on_a_grid, peer
from converted.write_vision import llama_cpp_sees

# llama.cpp turns the pairs that the sections leave over by a fourth axis, so these leave none.
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
_CHANGES = {  # short tables of positions keep the files small, and llama.cpp insists that the 12B hears
    "qwen3_vl": _ROPE,
    "qwen3_vl_moe": _ROPE,
    "gemma4": {"tower": {"position_embedding_size": 64}},
    "gemma4_unified": {"tower": {"mm_posemb_size": 20}, "outer": {"audio_config": {"audio_embed_dim": 32}}},
}


def as_published(name, config):
    """The converter reads the keys that publishers' files have."""
    text = {key: value for key, value in config["text_config"].items() if value is not None}
    text |= {key: value for key, value in models.CASES[name][1].items() if "global" in key}
    return config | {"text_config": text}


def write(name, checkout, python, folder):
    model = models.build(name, **_CHANGES.get(models.CASES[name][0], {}))
    on_a_grid(model.model.language_model)
    if not model.config.tie_word_embeddings:
        on_a_grid(model.lm_head)
    path = models.save(name, model, folder) / "config.json"
    path.write_text(json.dumps(as_published(name, json.loads(path.read_text()))))

    # llama.cpp runs the file of floats: beside a quantized matrix it rounds the activations as well.
    exact, mmproj = Path(folder, "f16.gguf"), CONVERTED / f"mmproj-{name}.gguf"
    for file, flags in ((exact, ["--no-mtp"] * ("qwen3_5" in name)), (mmproj, ["--mmproj"])):
        arguments = checkout, folder, str(file), "--outtype", "f16", *flags
        child = multiprocessing.get_context("fork").Process(target=convert, args=arguments)
        child.start()
        child.join()
        assert child.exitcode == 0
    peer(python, QUANTIZE, exact, CONVERTED / f"{name}.gguf")
    image = models.converted_picture(name)
    seen = llama_cpp_sees(python, exact, mmproj, image, models.CONVERTED_PROMPT)

    text = models.CONVERTED_PROMPT.format(models.placeholder(name))
    pixels = {"max_pixels": 1 << 16} if models.is_qwen(name) else {"max_soft_tokens": 280}
    theirs = their_logits(model, models.their_inputs(name, folder, text, [image], **pixels))
    kept = {
        "rows": seen["rows"][:: models.EVERY],
        "logits": seen["logits"],
        "transformers": theirs[-1 - len(FOLLOWING)],
    }
    np.savez(CONVERTED / name, **{key: value.astype(np.float16) for key, value in kept.items()})
    print(f"{name:20} llama.cpp from transformers: {np.abs(kept['logits'] - kept['transformers']).max():.4f}")


if __name__ == "__main__":
    for case in sys.argv[3:] or models.CASES:
        with tempfile.TemporaryDirectory() as temporary:
            write(case, *sys.argv[1:3], temporary)
