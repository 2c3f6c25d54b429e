"""Writes the files in vision/ again: tiny models that see, their mmproj files, and what llama.cpp computes.

PYTHONPATH=tests python -m converted.write_vision CHECKOUT PYTHON [FAMILY...]
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np
import tiny
from vision import CONVERTED, CONVERTED_CASES, drawn, seeing_folder

from converted.write import convert, peer

SEE = """
import ctypes, sys, llama_cpp, numpy
from llama_cpp import mtmd_cpp as mtmd
file, mmproj, folder, prompt = sys.argv[1:]
model = llama_cpp.Llama(file, n_threads=1, n_threads_batch=1, n_ctx=4096)
settings = mtmd.mtmd_context_params_default()
settings.n_threads, settings.use_gpu, settings.warmup = 1, False, False
tower = mtmd.mtmd_init_from_file(mmproj.encode(), model.model, settings)
assert tower
pixels = numpy.load(folder + "/pixels.npy")
bitmap = mtmd.mtmd_bitmap_init(*pixels.shape[1::-1], (ctypes.c_uint8 * pixels.size).from_buffer(pixels))
text, chunks = prompt.encode().replace(b"{}", mtmd.mtmd_default_marker()), mtmd.mtmd_input_chunks_init()
given = ctypes.byref(mtmd.mtmd_input_text(text, len(text), False, True))
assert not mtmd.mtmd_tokenize(tower, chunks, given, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
rows, width = [], llama_cpp.llama_model_n_embd_inp(model.model)
for number in range(mtmd.mtmd_input_chunks_size(chunks)):
    chunk = mtmd.mtmd_input_chunks_get(chunks, number)
    if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
        assert not mtmd.mtmd_encode_chunk(tower, chunk)
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
        rows.append(numpy.ctypeslib.as_array(mtmd.mtmd_get_output_embd(tower), shape).copy())
end = ctypes.byref(llama_cpp.llama_pos())
assert not mtmd.mtmd_helper_eval_chunks(tower, model.ctx, chunks, 0, 0, 512, True, end)
logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
numpy.savez(folder + "/seen.npz", rows=numpy.concatenate(rows), logits=logits)
"""


def llama_cpp_sees(python, file, mmproj, image, prompt):
    """The picture's rows and the last token's logits. The prompt has {} for the picture."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/pixels.npy", np.asarray(image))
        peer(python, SEE, file, mmproj, folder, prompt)
        return dict(np.load(f"{folder}/seen.npz"))


def converted_pair(checkout, folder, file, mmproj):
    for path, flags in ((file, ()), (mmproj, ("--mmproj",))):
        arguments = checkout, str(folder), str(path), "--outtype", "f16", *flags
        child = multiprocessing.get_context("fork").Process(target=convert, args=arguments)
        child.start()
        child.join()
        assert child.exitcode == 0


def write(family, checkout, python, folder):
    size, prompt, changes = CONVERTED_CASES[family]
    seeing_folder(folder, family, hidden_size=32, intermediate_size=32, num_attention_heads=2, **changes)
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config["text_config"] = {key: x for key, x in config["text_config"].items() if x is not None}
    path.write_text(json.dumps(config))
    # The converter copies a row of the embedding into Pixtral's mmproj, but only finds it under this name.
    tensors = {name.removeprefix("language_model."): x for name, x in tiny.read_tensors(folder)}
    tiny.write_safetensors(Path(folder, "model.safetensors"), tensors)
    files = CONVERTED / f"{family}.gguf", CONVERTED / f"mmproj-{family}.gguf"
    converted_pair(checkout, folder, *files)
    np.savez(CONVERTED / family, **llama_cpp_sees(python, *files, drawn(0, *size), prompt))


if __name__ == "__main__":
    CONVERTED.mkdir(exist_ok=True)
    for name in sys.argv[3:] or CONVERTED_CASES:
        with tempfile.TemporaryDirectory() as temporary:
            write(name, *sys.argv[1:3], temporary)
