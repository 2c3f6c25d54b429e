"""How far forerun's and llama.cpp's distributions are from transformers' in float32.

    python scripts/divergence.py HUB_NAME [FILE.gguf ...] [--peer PYTHON_WITH_LLAMA_CPP]

The text is the opening of Python's own reference on the data model, so nothing is downloaded but the model.
"""

import argparse
import json
import subprocess
from pydoc_data.topics import topics

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from forerun import LLM
from forerun.cache.prefix import PageTable
from forerun.plan.batch import Segment

POSITIONS = 1000
PEER = """
import json, sys, llama_cpp
path, tokens = json.load(sys.stdin)
model = llama_cpp.Llama(path, n_ctx=len(tokens) + 1, logits_all=True, verbose=False)
model.eval(tokens)
sys.stdout.buffer.write(model.scores[: len(tokens)].tobytes())
"""


def own_logits(llm: LLM, tokens: list[int]) -> NDArray[np.float32]:
    runner, table, rows = llm._runner, PageTable(), []
    runner.cache.reserve(table, len(tokens))
    for start in range(0, len(tokens), runner.capacity.rows):
        chunk = tokens[start : start + runner.capacity.rows]
        rows.append(
            runner.run([Segment(chunk, start, table.pages, [], len(chunk))]).whole[: len(chunk)].copy()
        )
    return np.concatenate(rows)


def peer_logits(python: str, path: str, tokens: list[int]) -> NDArray[np.float32]:
    question = json.dumps([path, tokens]).encode()
    answer = subprocess.run([python, "-c", PEER], input=question, capture_output=True, check=True)
    return np.frombuffer(answer.stdout, np.float32).reshape(len(tokens), -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--peer")
    args = parser.parse_args()

    exact = LLM(args.model, weights="bf16", draft="off")
    tokens = exact._encode(topics["objects"] + topics["types"][:2000])[:POSITIONS]
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        truth = oracle(torch.tensor([tokens])).logits[0].double().log_softmax(-1)

    def report(name: str, logits: NDArray[np.float32]) -> None:
        found = torch.tensor(logits).double().log_softmax(-1)
        divergence = (truth.exp() * (truth - found)).sum(-1).mean()
        agreement = (truth.argmax(-1) == found.argmax(-1)).double().mean()
        print(f"{name}: mean KL {divergence:.3g}, top-1 agreement {agreement:.1%}, {len(tokens)} positions")

    report("forerun bf16", own_logits(exact, tokens))
    for path in args.files:
        report(f"forerun {path}", own_logits(LLM(path, draft="off"), tokens))
        if args.peer:
            report(f"llama.cpp {path}", peer_logits(args.peer, path, tokens))


if __name__ == "__main__":
    main()
