"""Lets llama.cpp run the tests' GGUF files, and prints the largest difference from our logits.

    PYTHONPATH=tests python -m models.against_llama_cpp PYTHON

PYTHON is an interpreter that has llama-cpp-python.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import converter
import families
import numpy as np
from models.replay import TOKENS, YARN, checkpoint_of, replayed

from forerun.models import record_plan

PEER = """
import json, sys, llama_cpp, numpy
tokens = json.loads(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
model.eval(tokens)
numpy.save(sys.argv[1] + ".npy", model.scores[: len(tokens)])
"""
SQUARE = {"linear_key_head_dim": 32}  # llama.cpp's state is square
LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": {"rope_type": "default"},
}
CASES = {
    "mistral": ("mistral", {"sliding_window": None}),  # llama.cpp has no window for it
    "mistral3": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3.5": (families.HYBRID, SQUARE),
    "qwen3.5 with its head": (families.HYBRID, SQUARE | {"mtp": True}),
    "gemma3": ("gemma3_text", {"rope_parameters": LINEAR}),
    "bitnet": ("bitnet", {"hidden_act": "silu"}),
}


def main(python):
    for name, (family, config) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            families.write(family, folder, **config)
            file = converter.convert(folder, Path(folder, "m.gguf"), architecture=name * (name == "mistral3"))
            subprocess.run([python, "-c", PEER, file, json.dumps(TOKENS)], check=True)
            ours, theirs = replayed(record_plan(checkpoint_of(file, "auto"))), np.load(f"{file}.npy")
            print(f"{name:24}{np.abs(ours - theirs).max():.4f} in logits of up to {np.abs(theirs).max():.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
