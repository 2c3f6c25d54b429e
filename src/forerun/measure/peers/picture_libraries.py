"""How other libraries give the first token about a picture, for library_worker.py."""

from __future__ import annotations

import ctypes
import os
from importlib import import_module
from typing import Any

_BATCH = 512
_CONTEXT = 8192


class TransformersAnswerer:
    def __init__(self, model: str, threads: int) -> None:
        library, torch = import_module("transformers"), import_module("torch")
        torch.set_num_threads(threads)
        self.name = f"transformers {library.__version__}"
        self.settings = [{"type": "float32"}]
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # noqa: SLF001 (elsewhere it is many times slower)
            self.settings.append({"type": "bfloat16"})
        self._processor = library.AutoProcessor.from_pretrained(model)
        self._models = {
            x["type"]: library.AutoModelForImageTextToText.from_pretrained(model, dtype=x["type"])
            for x in self.settings
        }

    def run(self, file: str, question: str, prompt: str, type: str) -> dict[str, Any]:
        parts = [{"type": "image", "path": file}, {"type": "text", "text": question}]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model = self._models[type]
        ids = model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)[0]
        return {"prompt_tokens": len(ids) - 1, "token": int(ids[-1])}


class LlamaAnswerer:
    """Through the C APIs of llama.cpp and of its mtmd. `model` has its tower beside it, as mmproj-NAME."""

    def __init__(self, model: str, threads: int) -> None:
        api = self._api = import_module("llama_cpp")
        self._mtmd = import_module("llama_cpp.mtmd_cpp")
        self._model = import_module("llama_worker").load_model(api, model)  # beside the running script
        folder, name = os.path.split(model)
        self.name = f"llama.cpp (llama_cpp {api.__version__}) on {name}"
        self.settings = [{"flash": on} for on in (False, True)]
        tower = os.path.join(folder, f"mmproj-{name}")
        self._contexts = {
            on: (self._text(threads, on), self._tower(tower, threads, on)) for on in (False, True)
        }
        self._sampler = api.llama_sampler_init_greedy()

    def run(self, file: str, question: str, prompt: str, flash: bool) -> dict[str, Any]:
        """`prompt` is the template's text, with <__media__> for the picture."""
        api, mtmd, (context, tower) = self._api, self._mtmd, self._contexts[flash]
        api.llama_memory_clear(api.llama_get_memory(context), False)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(tower, os.fsencode(file), False)
        text = mtmd.mtmd_input_text(prompt.encode(), len(prompt.encode()), False, True)
        chunks, bitmaps = mtmd.mtmd_input_chunks_init(), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        status = mtmd.mtmd_tokenize(tower, chunks, ctypes.byref(text), bitmaps, 1)
        end = ctypes.byref(ctypes.c_int32())
        if status := status or mtmd.mtmd_helper_eval_chunks(tower, context, chunks, 0, 0, _BATCH, True, end):
            raise RuntimeError(f"llama.cpp failed on the picture with status {status}")
        count = mtmd.mtmd_helper_get_n_tokens(chunks)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return {"prompt_tokens": count, "token": api.llama_sampler_sample(self._sampler, context, -1)}

    def _text(self, threads: int, flash: bool) -> Any:
        params = self._api.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = _CONTEXT, _BATCH, _BATCH
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type, params.no_perf = int(flash), True
        return self._api.llama_init_from_model(self._model, params)

    def _tower(self, file: str, threads: int, flash: bool) -> Any:
        params = self._mtmd.mtmd_context_params_default()
        params.use_gpu, params.print_timings, params.warmup = False, False, False
        params.n_threads, params.flash_attn_type = threads, int(flash)
        if tower := self._mtmd.mtmd_init_from_file(os.fsencode(file), self._model, params):
            return tower
        raise RuntimeError(f"llama.cpp could not load {file}")


LIBRARIES = {"transformers": TransformersAnswerer, "llama.cpp": LlamaAnswerer}
