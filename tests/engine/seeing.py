"""Tiny models that see, and prompts with pictures for them."""

from dataclasses import replace

import vision
import vision_qwen_gemma
from engine.rig import core_of

from forerun import SamplingParams
from forerun.load.picture import Picture

GREEDY = SamplingParams(max_tokens=8, temperature=0, logprobs=3, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.1, seed=5, repeat_penalty=1.2, dry_multiplier=0.8)


def write(name, path, **settings):
    if name in vision.FAMILIES:
        return vision.seeing_folder(path, name, max_position_embeddings=1024, **settings)
    return vision_qwen_gemma.write(name, path, **settings)


def turn(llm, words):
    """A user's message, with {} for each picture, as the template would write it."""
    mark = llm._engine.vision().placeholder
    mark = f"<|vision_start|>{mark}<|vision_end|>" if mark == "<|image_pad|>" else mark
    return f"<|im_start|>user\n{words.replace('{}', mark)}<|im_end|>\n<|im_start|>assistant\n"


def asked(llm, words, *seeds, size=(60, 40)):
    pictures = [Picture(vision.drawn(seed, *size)) for seed in seeds]
    return llm._engine.encode_pictures(turn(llm, words), pictures)


def cold(llm, prompt, params=GREEDY):
    with llm._engine.paused() as core:
        core.runner.cache.clear()
        if core.scheduler.pictures:
            core.scheduler.pictures.forget()
    return llm._engine.generate(prompt, params)


def tower_of(llm):
    return core_of(llm).scheduler.pictures.tower
