"""How far forerun's and llama.cpp's distributions are from exact ones.

The loss from the weights, against transformers in float32:

    python scripts/divergence.py HUB_NAME [FILE.gguf ...] [--peer PYTHON_WITH_LLAMA_CPP]

The loss from the cache, each engine against its own f16 cache on the same file:

    python scripts/divergence.py FILE.gguf [...] --kv q8 --kv q4 [--peer PYTHON_WITH_LLAMA_CPP]

The default text is from Python's own reference on the data model, so nothing is downloaded but the model.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from tempfile import TemporaryFile

import numpy as np

from forerun import ForerunError
from forerun.engine import Engine
from forerun.measure.internals import Row, logit_rows
from forerun.measure.quality.evaluate import read_prose
from forerun.measure.quality.likelihood import likelihood
from forerun.measure.quality.scoring import Window, cut_windows, opening, plain_tokens
from forerun.models import open_checkpoint
from forerun.options import Options
from forerun.runtime.machine import usable_threads

PEER_TYPES = {"f16": (1, 1), "q8": (8, 8), "q4": (2, 2), "q8-q4": (8, 2)}  # ggml's F16, Q8_0 and Q4_0
PEER = """
import json, sys, llama_cpp
path, tokens, settings = json.load(sys.stdin)
model = llama_cpp.Llama(path, n_ctx=len(tokens) + 1, logits_all=True, verbose=False, **settings)
model.eval(tokens)
sys.stdout.buffer.write(model.scores[: len(tokens)].data)
"""


def own_rows(model: str, window: Window, **options: str) -> Iterator[Row]:
    engine = Engine(model, Options(draft="off", context=len(window.tokens), **options))
    return logit_rows(engine, window.tokens, window.depth)


def peer_rows(python: str, path: str, window: Window, kv: str | None = None) -> Iterable[Row]:
    settings = dict.fromkeys(("n_threads", "n_threads_batch"), usable_threads())
    if kv:  # llama.cpp quantizes V only under flash attention
        settings |= {"flash_attn": True, "type_k": PEER_TYPES[kv][0], "type_v": PEER_TYPES[kv][1]}
    inputs = window.tokens[:-1]
    with TemporaryFile() as file:
        question = json.dumps([path, inputs, settings]).encode()
        if subprocess.run([python, "-c", PEER], input=question, stdout=file).returncode:
            raise ForerunError(f"llama.cpp failed on {path}")
        return np.memmap(file, np.float32, "r").reshape(len(inputs), -1)[window.depth - 1 :]


def kept(rows: Iterable[Row]) -> Iterable[Row]:
    """On disk, to be read once for each candidate."""
    with TemporaryFile() as file:
        for row in rows:
            file.write(row.tobytes())
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(-1, len(row))


def report(name: str, window: Window, rows: Iterable[Row], truth: Iterable[Row]) -> None:
    found = likelihood(window.targets, rows, truth)
    apart = found.divergence
    print(
        f"{name}: mean KL {apart.kl.value:.3g} +/- {apart.kl.error or float('nan'):.2g}, "
        f"99th percentile {apart.kl_p99:.3g}, top-1 agreement {apart.top1_agreement.value:.1%}, "
        f"perplexity {found.perplexity.value:.3f} against {apart.baseline_perplexity.value:.3f}, "
        f"{found.tokens} positions",
        flush=True,
    )


def compare_weights(model: str, files: list[str], window: Window, peer: str | None) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        truth = oracle(torch.tensor([window.tokens[:-1]])).logits[0, window.depth - 1 :].numpy()
    report("forerun bf16", window, own_rows(model, window, weights="bf16"), truth)
    for path in files:
        report(f"forerun {path}", window, own_rows(path, window), truth)
        if peer:
            report(f"llama.cpp {path}", window, peer_rows(peer, path, window), truth)


def compare_caches(path: str, types: list[str], window: Window, peer: str | None) -> None:
    truth = kept(own_rows(path, window, kv="f16"))
    for kv in types:
        report(f"forerun {path}, {kv} cache", window, own_rows(path, window, kv=kv), truth)
    if peer:
        truth = peer_rows(peer, path, window, "f16")
        for kv in types:
            report(f"llama.cpp {path}, {kv} cache", window, peer_rows(peer, path, window, kv), truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--peer")
    parser.add_argument("--kv", action="append", choices=list(PEER_TYPES), help="a cache type; repeatable")
    parser.add_argument("--text", help="a text file, or builtin")
    parser.add_argument("--tokens", type=int, default=1000, help="positions to run")
    parser.add_argument("--depth", type=int, default=1, help="tokens at the start that are not scored")
    args = parser.parse_args()

    tokenizer = open_checkpoint(args.model).tokenizer
    text = read_prose(args.text) if args.text else topics["objects"] + topics["types"]
    window = cut_windows(plain_tokens(tokenizer, text), opening(tokenizer), args.tokens + 1, args.depth)[0]
    if args.kv:
        for path in [args.model, *args.files]:
            compare_caches(path, args.kv, window, args.peer)
    else:
        compare_weights(args.model, args.files, window, args.peer)


if __name__ == "__main__":
    try:
        main()
    except ForerunError as error:
        sys.exit(str(error))
