"""How other libraries embed calls, which are lists of texts, for library_worker.py."""

from __future__ import annotations

import ctypes
import os
from importlib import import_module
from typing import Any

import numpy as np

_MOST_SEQUENCES = 64


class SentenceTransformersEmbedder:
    def __init__(self, model: str, threads: int) -> None:
        library = import_module("sentence_transformers")
        import_module("torch").set_num_threads(threads)
        self.name = f"sentence-transformers {library.__version__}"
        self.settings = [{"batch": size} for size in (4, 8, 16, 32, 64)]
        self._model = library.SentenceTransformer(model, device="cpu")

    def run(self, calls: list[list[str]], batch: int) -> Any:
        return np.concatenate(
            [self._model.encode(x, batch_size=batch, show_progress_bar=False) for x in calls]
        )


class LlamaEmbedder:
    """Through the C API. Its attention is square in a batch's tokens, so a small batch may be the fastest."""

    def __init__(self, model: str, threads: int) -> None:
        api = self._api = import_module("llama_cpp")
        self._model = import_module("llama_worker").load_model(api, model)  # beside the running script
        self.name = f"llama.cpp (llama_cpp {api.__version__}) on {os.path.basename(model)}"
        self.settings = [{"tokens": n, "flash": on} for n in (64, 128, 256, 512) for on in (False, True)]
        self._vocabulary, self._width = (
            api.llama_model_get_vocab(self._model),
            api.llama_model_n_embd(self._model),
        )
        self._room = room = min(api.llama_model_n_ctx_train(self._model), 2048)
        self._contexts = {on: self._context(threads, on) for on in (False, True)}
        self._batch, self._ids = api.llama_batch_init(room, 0, 1), (ctypes.c_int32 * room)()

    def run(self, calls: list[list[str]], tokens: int, flash: bool) -> Any:
        return np.concatenate([self._embed(texts, tokens, flash) for texts in calls])

    def _embed(self, texts: list[str], tokens: int, flash: bool) -> Any:
        batches: list[list[list[int]]] = [[]]
        for ids in map(self._tokenize, texts):
            last = batches[-1]
            if last and (sum(map(len, last), len(ids)) > tokens or len(last) == _MOST_SEQUENCES):
                batches.append([])
            batches[-1].append(ids)
        return np.array(
            [vector for batch in batches for vector in self._decode(self._contexts[flash], batch)]
        )

    def _context(self, threads: int, flash: bool) -> Any:
        params = self._api.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self._room
        params.n_threads = params.n_threads_batch = threads
        params.n_seq_max, params.kv_unified = _MOST_SEQUENCES, True
        params.embeddings, params.flash_attn_type, params.no_perf = True, int(flash), True
        return self._api.llama_init_from_model(self._model, params)

    def _tokenize(self, text: str) -> list[int]:
        data = text.encode()
        count = self._api.llama_tokenize(
            self._vocabulary, data, len(data), self._ids, self._room, True, False
        )
        return list(self._ids[:count])

    def _decode(self, context: Any, texts: list[list[int]]) -> list[Any]:
        api, batch, row = self._api, self._batch, 0
        token, place, counts, owners, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for number, ids in enumerate(texts):
            for position, each in enumerate(ids):
                token[row], place[row], counts[row], owners[row][0], wanted[row] = (
                    each,
                    position,
                    1,
                    number,
                    1,
                )
                row += 1
        batch.n_tokens = row
        if memory := api.llama_get_memory(context):
            api.llama_memory_clear(memory, False)
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        found = (api.llama_get_embeddings_seq(context, number) for number in range(len(texts)))
        return [np.ctypeslib.as_array(pointer, (self._width,)).copy() for pointer in found]


LIBRARIES = {"sentence-transformers": SentenceTransformersEmbedder, "llama.cpp": LlamaEmbedder}
