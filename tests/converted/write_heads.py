"""Writes the side files in `heads` again, and prints how far our guesses are from transformers'.

    PYTHONPATH=tests python -m converted.write_heads CHECKOUT PYTHON

The arguments are those of `write.py`. Beside each mtp-NAME.gguf, NAME.npy holds transformers' last guesses.
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import families
import numpy as np
import tiny
from models.replay import GUESS, TEXT, checkpoint_of, guessed
from mtp_heads import their_guesses

from converted import CASES, EAGLE, FOLDER, HEADS, MTP_FILES
from converted.write import QUANTIZE, as_published, convert, on_a_grid, peer
from forerun.models import record_head, record_side_head


def converted(checkout, folder, file, *flags):
    child = multiprocessing.get_context("fork").Process(target=convert, args=(checkout, folder, file, *flags))
    child.start()
    child.join()
    assert child.exitcode == 0
    return file


def write_mtp(name, checkout, python, folder):
    family, changes = CASES[name]
    model = on_a_grid(families.build(family, **{k: v for k, v in changes.items() if k != "mtp"}))
    mtp = on_a_grid(families.build_mtp(model))
    path = families.save(model, folder, mtp) / "config.json"
    config = as_published(json.loads(path.read_text()), families.FAMILIES[family] | changes)
    path.write_text(json.dumps(config | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}))

    side, truth = HEADS / f"mtp-{name}.gguf", their_guesses(mtp, TEXT, GUESS)
    peer(python, QUANTIZE, converted(checkout, folder, f"{folder}/head.gguf", "--mtp"), side)
    np.save(HEADS / name, truth[-3:].astype(np.float16))
    whole = checkpoint_of(converted(checkout, folder, f"{folder}/whole.gguf"))
    target = checkpoint_of(FOLDER / f"{name}.gguf")
    apart = record_side_head(checkpoint_of(side, target=target), target)
    gaps = [np.abs(guessed(*pair) - truth).max() for pair in ((whole, record_head(whole)), (target, apart))]
    print(f"{name:20} within the model: {gaps[0]:.4f}  apart: {gaps[1]:.4f}")


def write_eagle(checkout, folder):
    target = families.write("qwen3", Path(folder, "target"))
    head = families.write_eagle(Path(folder, "head"), **EAGLE)
    tiny.write_tokenizer(head)  # where `convert` looks for it
    flags = ("--target-model-dir", str(target), "--outtype", "bf16")
    converted(checkout, str(head), str(HEADS / "eagle3-qwen3.gguf"), *flags)


if __name__ == "__main__":
    HEADS.mkdir(exist_ok=True)
    for case in MTP_FILES:
        with tempfile.TemporaryDirectory() as temporary:
            write_mtp(case, *sys.argv[1:3], temporary)
    with tempfile.TemporaryDirectory() as temporary:
        write_eagle(sys.argv[1], temporary)
