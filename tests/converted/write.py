"""Writes this folder's files again, and prints how far llama.cpp's logits and ours are from transformers'.

    PYTHONPATH=tests python -m converted.write CHECKOUT PYTHON [NAME...]

CHECKOUT is a folder of llama.cpp's source, and PYTHON an interpreter that has llama-cpp-python.
"""

import json
import logging
import multiprocessing
import runpy
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import families
import numpy as np
import torch
from models.replay import TOKENS, checkpoint_of, replayed, their_logits

from converted import CASES, FOLDER, MERGED, ROWS, merged
from forerun.models import record_plan

QUANTIZE = """
import ctypes, sys, llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype, settings.pure, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True, 1
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), ctypes.byref(settings)))
"""
RUN = """
import json, sys, llama_cpp, numpy
tokens = json.loads(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, logits_all=True)
model.eval(tokens)
numpy.save(sys.argv[1] + ".npy", model.scores[: len(tokens)])
"""


def on_a_grid(module):
    """Matrices that Q4_0 holds exactly along either axis, so that the quantizer loses nothing."""
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1 and parameter.shape[-1] >= 32 and not name.endswith("bias"):
            rows, columns = np.indices(parameter.shape)[-2:]
            codes = np.random.default_rng(zlib.crc32(name.encode())).integers(-7, 8, parameter.shape)
            codes[(rows - columns) % 32 == 0] = -8
            step = 2.0 ** round(np.log2(parameter.detach().std().item() / 4.5))
            parameter.data.copy_(torch.from_numpy(codes * step))
    return module


def as_published(config, stated):
    """The converter reads the keys that publishers' files have. transformers now saves some others."""
    family = config["model_type"]
    config = {key: value for key, value in config.items() if value is not None or "intermediate" in key}
    if family.startswith("gemma4"):
        config |= {key: stated[key] for key in stated if "global" in key}
        config.setdefault("moe_intermediate_size", None)
        config["architectures"] = ["Gemma4ForCausalLM"]  # the 12B's own is only known with its pictures
    elif family == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in x else "attention" for x in config["layer_types"]]
    elif family == "nemotron_h":
        config |= {key: stated[key] for key in ("hybrid_override_pattern", "num_hidden_layers")}
        if "E" not in config["hybrid_override_pattern"]:
            config = {key: value for key, value in config.items() if "expert" not in key and key != "n_group"}
    elif family in ("deepseek_v3", "glm4_moe_lite"):
        config |= {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
    elif family == "qwen4_exp_text":
        config["layer_types"] = stated["layer_types"]
    elif stated.get("mtp"):
        config |= {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
    return config


def convert(checkout, folder, file, *flags):
    """Runs the converter on the config as it is, and spares it from telling which tokenizer ours is."""
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    from conversion import base

    prepare, config = base.TextModel.prepare_metadata, Path(folder, "config.json").read_text()

    def with_our_vocabulary(self, *args, **keywords):
        self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda tokenizer: "smollm"
        prepare(self, *args, **keywords)

    base.TextModel.prepare_metadata = with_our_vocabulary
    base.ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads(config))
    logging.disable(logging.WARNING)
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", file, "--model-name", "tiny", *flags]
    if "qwen4" in config and "mtp_num_hidden_layers" not in config:  # or it insists on a head
        sys.argv.append("--no-mtp")
    runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")


def peer(python, script, *arguments):
    done = subprocess.run([python, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def write(name, checkout, python, folder):
    family, changes = CASES[name]
    model = on_a_grid(families.build(family, **{k: v for k, v in changes.items() if k != "mtp"}))
    families.save(model, folder, on_a_grid(families.build_mtp(model)) if changes.get("mtp") else None)
    path, exact, quantized = Path(folder, "config.json"), f"{folder}/f32.gguf", FOLDER / f"{name}.gguf"
    config = as_published(json.loads(path.read_text()), families.FAMILIES[family] | changes)
    path.write_text(json.dumps(config))

    child = multiprocessing.get_context("fork").Process(target=convert, args=(checkout, folder, exact))
    child.start()
    child.join()
    assert child.exitcode == 0
    peer(python, QUANTIZE, exact, quantized)

    def llama_cpp(file):
        peer(python, RUN, file, json.dumps(TOKENS))
        return np.load(f"{file}.npy")

    # llama.cpp runs the file of floats: beside a quantized matrix it rounds the activations as well.
    logits = {"transformers": their_logits(model), "llama.cpp": llama_cpp(exact)}
    np.savez(FOLDER / name, **{who: rows[ROWS].astype(np.float16) for who, rows in logits.items()})
    logits["folder"], logits["file"] = (replayed(record_plan(checkpoint_of(x))) for x in (folder, quantized))
    if name in MERGED:
        logits["llama.cpp, merged"] = llama_cpp(merged(exact, f"{folder}/merged.gguf"))
    truth = logits.pop("transformers")
    gaps = {who: np.abs(rows - truth).max(axis=1) for who, rows in logits.items()}
    print(f"{name:20}", *(f"{who}: {np.median(x):.4f} to {x.max():.4f} " for who, x in gaps.items()))


if __name__ == "__main__":
    for case in sys.argv[3:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            write(case, *sys.argv[1:3], temporary)
