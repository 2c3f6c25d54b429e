"""Writes the files in adapters/ again, with llama.cpp's convert_lora_to_gguf.py.

PYTHONPATH=tests python -m converted.write_adapters CHECKOUT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import adapters
import families

from converted import CASES, FOLDER
from converted.write import as_published, on_a_grid

ADAPTERS = FOLDER / "adapters"
# Models that have an adapter there, and what it changes besides their layers' matrices.
CONVERTED = {"mistral": "|model.embed_tokens|lm_head", "qwen3_5_text": "", "granite4_attention": ""}
# On the config as it is: transformers would rename Granite's layer_types, which the converter then misreads.
_CONVERT = """
import json, runpy, sys
checkout = sys.argv.pop(1)
sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
from conversion import base
base.ModelBase.load_hparams = staticmethod(lambda *_, **__: json.load(open("model/config.json")))
runpy.run_path(f"{checkout}/convert_lora_to_gguf.py", run_name="__main__")
"""


def model_and_adapter(name, folder):
    """Saves the model that NAME.gguf holds to folder/model, and its adapter to folder/adapter."""
    family, changes = CASES[name]
    model = on_a_grid(families.build(family, **{k: v for k, v in changes.items() if k != "mtp"}))
    families.save(model, folder / "model")
    return adapters.adapt(model, folder / "adapter", adapters.linears(model) + CONVERTED.get(name, ""))


def write(name, checkout, folder):
    model_and_adapter(name, folder)
    family, changes = CASES[name]
    config = folder / "model" / "config.json"
    config.write_text(
        json.dumps(as_published(json.loads(config.read_text()), families.FAMILIES[family] | changes))
    )
    (folder / "adapter" / "README.md").unlink()  # it would put the folder's path in the file
    flags = ["--base", "model", "--outfile", ADAPTERS.resolve() / f"{name}.gguf", "adapter"]
    subprocess.run([sys.executable, "-c", _CONVERT, checkout, *flags], check=True, cwd=folder)


if __name__ == "__main__":
    for case in CONVERTED:
        with tempfile.TemporaryDirectory() as temporary:
            write(case, sys.argv[1], Path(temporary))
