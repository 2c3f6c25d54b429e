"""Times llama.cpp on request. It is run as a script by a Python that may have only llama_cpp.

Each line of input is a JSON object, and gets one in answer. The first gives the setup, and each later one
names a measure, unless the setup has a prompt: then this answers as forerun.measure.launched does.
The C API is used throughout, so that Python costs llama.cpp next to nothing.
"""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from time import perf_counter
from typing import Any

_BATCH = 512
_LOOKUP_MATCH = 3  # tokens in the longest match that prompt lookup tries
_TYPES = {"f16": 1, "q4": 2, "q8": 8}  # ggml's numbers for F16, Q4_0 and Q8_0
_RESIDENT = os.path.join(os.path.dirname(__file__), os.pardir, "resident.py")
_BLOCK = 64  # tokens that a made-up cache repeats


class Context:
    """The measures are those of forerun.measure.arm.Arm, each a list of seconds, and `answer`."""

    def __init__(self, api: Any, model: Any, setup: dict[str, Any], flash: bool) -> None:
        params = api.llama_context_default_params()
        params.n_ctx = max(setup["context"], _BATCH)
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = setup["threads"]
        params.type_k, params.type_v = (_TYPES[name] for name in setup["kv"])
        if setup["deep"]:  # a second sequence in the same cells, for `_make_up`
            params.n_seq_max, params.kv_unified = 2, True
        params.flash_attn_type = int(flash)
        params.no_perf = True
        self._api = api
        self._context = api.llama_init_from_model(model, params)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context with a {'-'.join(setup['kv'])} cache")
        self._memory = api.llama_get_memory(self._context)
        self._vocabulary = api.llama_model_get_vocab(model)
        self._sampler = api.llama_sampler_init_greedy()
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0
        self._piece = ctypes.create_string_buffer(1024)
        self._held: list[int] = []  # the prompt that `answer` left in the cache

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> list[float]:
        self._keep(prompt, kept)
        token = self._next(prompt[kept:], kept)
        started = perf_counter()
        for position in range(len(prompt), len(prompt) + steps):
            token = self._next([token], position)
        return [perf_counter() - started]

    def prefill(self, prompt: list[int], kept: int = 0) -> list[float]:
        self._keep(prompt, kept)
        started = perf_counter()
        self._next(prompt[kept:], kept)
        return [perf_counter() - started]

    def rows(self, tokens: list[int], depth: int, counts: list[int], tries: int) -> list[float]:
        def step(count: int) -> float:
            self._forget(depth)
            started = perf_counter()
            self._run(tokens[depth : depth + count], depth, count)
            self._api.llama_synchronize(self._context)
            return perf_counter() - started

        self._forget(0)
        self._next(tokens[:depth], 0)
        return [min(step(count) for _ in range(tries)) for count in counts]

    def answer(
        self, prompt: list[int], most: int, temperature: float, seed: int, lookup: int
    ) -> dict[str, Any]:
        """Until the text ends. The guesses are the package's own, checked here without its slower loop."""
        api, guess = self._api, _prompt_lookup(lookup)
        sampler = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        if temperature:
            api.llama_sampler_chain_add(sampler, api.llama_sampler_init_temp(temperature))
            api.llama_sampler_chain_add(sampler, api.llama_sampler_init_dist(seed))
        else:
            api.llama_sampler_chain_add(sampler, api.llama_sampler_init_greedy())
        kept = len(prompt) - 1 if prompt == self._held else 0
        self._forget(kept)
        text = [*prompt, self._next(prompt[kept:], kept, sampler)]
        self._held, limit = prompt, len(prompt) + most

        def ended() -> bool:
            return len(text) >= limit or bool(api.llama_vocab_is_eog(self._vocabulary, text[-1]))

        counts = {"steps": 0, "drafted": 0, "accepted": 0}
        started = perf_counter()
        while not ended():
            guesses = guess(text)[: limit - len(text) - 1]
            self._run([text[-1], *guesses], len(text) - 1, 1 + len(guesses))
            counts["steps"] += 1
            counts["drafted"] += len(guesses)
            for row, guessed in enumerate([*guesses, None]):
                text.append(self._draw(sampler, row))
                counts["accepted"] += text[-1] == guessed
                if text[-1] != guessed or ended():
                    break
            if guesses:
                self._forget(len(text) - 1)
        seconds = perf_counter() - started
        api.llama_sampler_free(sampler)
        return {"seconds": seconds, "token_ids": text[len(prompt) :], **counts}

    def _keep(self, prompt: list[int], count: int) -> None:
        if count and self._api.llama_memory_seq_pos_max(self._memory, 0) + 1 < count:
            self._make_up(prompt, count)
        self._forget(count)

    def _make_up(self, prompt: list[int], count: int) -> None:
        """Fills the cache with copies of the first block. Attention takes as long as over real text."""
        api, memory = self._api, self._memory
        block = min(_BLOCK, count)
        self._forget(0)
        self._next(prompt[:block], 0)
        size = api.llama_state_seq_get_size(self._context, 0)
        state = (ctypes.c_uint8 * size)()
        api.llama_state_seq_get_data(self._context, state, size, 0)
        end = (count - 1) // block * block
        for start in range(block, end, block):
            if not api.llama_state_seq_set_data(self._context, state, size, 1):
                raise RuntimeError("llama.cpp could not copy a block of its cache")
            api.llama_memory_seq_add(memory, 1, -1, -1, start)
            api.llama_memory_seq_cp(memory, 1, 0, -1, -1)
            api.llama_memory_seq_rm(memory, 1, -1, -1)
        if end:  # the first step after a move rotates the keys, and must not be a timed one
            self._next(prompt[end:count], end)

    def _forget(self, start: int) -> None:
        self._held = self._held[:start]
        self._api.llama_memory_seq_rm(self._memory, 0, start, -1)

    def _next(self, tokens: list[int], start: int, sampler: Any = None) -> int:
        for at in range(0, len(tokens), _BATCH):
            self._run(tokens[at : at + _BATCH], start + at, int(at + _BATCH >= len(tokens)))
        return self._draw(sampler or self._sampler, -1)

    def _draw(self, sampler: Any, row: int) -> int:
        token: int = self._api.llama_sampler_sample(sampler, self._context, row)
        self._api.llama_token_to_piece(self._vocabulary, token, self._piece, len(self._piece), 0, False)
        return token

    def _run(self, tokens: list[int], start: int, wanted: int) -> None:
        batch = self._batch
        ids, positions, logits = batch.token, batch.pos, batch.logits
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            ids[row], positions[row], logits[row] = token, start + row, row >= len(tokens) - wanted
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


def _prompt_lookup(count: int) -> Callable[[list[int]], list[int]]:
    if not count:
        return lambda text: []
    import numpy as np  # llama_cpp needs it too

    drafter = import_module("llama_cpp.llama_speculative").LlamaPromptLookupDecoding(_LOOKUP_MATCH, count)
    return lambda text: drafter(np.array(text, np.intc)).tolist()


def load_model(api: Any, file: str, mapped: bool = True) -> Any:
    api.llama_backend_init()
    params = api.llama_model_default_params()
    params.n_gpu_layers = 0
    if not mapped:
        params.load_mode, params.use_mmap = 0, False  # newer versions have the first, and older the second
    model = api.llama_model_load_from_file(os.fsencode(file), params)
    if not model:
        raise RuntimeError(f"llama.cpp could not load {file}")
    return model


def _measures(api: Any, setup: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    model = load_model(api, setup["file"])
    choices = (False, True) if setup["kv"][1] == "f16" else (True,)
    contexts = {flash: Context(api, model, setup, flash) for flash in choices}
    for context in contexts.values():
        context.decode([0, 0], 1)  # maps the weights in
    yield {"name": name}
    for line in sys.stdin:
        question = json.loads(line)
        measure = getattr(contexts[question.pop("flash")], question.pop("measure"))
        found = measure(**question)
        yield found if isinstance(found, dict) else {"seconds": found}


def _launch(api: Any, setup: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """One context and no warm-up. Flash attention needs the smaller buffers."""
    holding = runpy.run_path(_RESIDENT)["holding"]
    started = perf_counter()
    context = Context(api, load_model(api, setup["file"], setup["mapped"]), setup, flash=True)
    loaded, after_loading = perf_counter(), holding()
    seconds = {"load_seconds": loaded - started, "prompt_seconds": context.prefill(setup["prompt"])[0]}
    yield {"name": name, **seconds, "loaded": after_loading, "held": holding()}
    for line in sys.stdin:
        work = json.loads(line)
        context.prefill(work["prefill"])
        context.decode(setup["prompt"], work["steps"])
        yield {"held": holding()}


def main() -> None:
    # Native code may print, so answers go to a copy of standard output and all else to standard error.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import llama_cpp

    setup = json.loads(sys.stdin.readline())
    serve = _launch if "prompt" in setup else _measures
    for answer in serve(llama_cpp, setup, f"llama.cpp (llama_cpp {llama_cpp.__version__})"):
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
