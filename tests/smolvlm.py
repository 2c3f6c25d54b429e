"""SmolVLM's greedy answers from transformers and from forerun's plans, and pictures that it can read."""

import json
from functools import cache

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from vision import SMOLVLM, prefilled, their_inputs, their_processor

from forerun.load import choose_forms
from forerun.models import open_checkpoint, record_plan, record_vision
from forerun.plan.batch import Segment


def with_pixels(path, **settings):
    """The published model, with other settings for its processor."""
    checkpoint = open_checkpoint(SMOLVLM)
    record_vision(checkpoint)  # which fetches what an older download lacks
    for file in checkpoint.folder.iterdir():
        if file.name == "preprocessor_config.json":
            (path / file.name).write_text(json.dumps(json.loads(file.read_text()) | settings))
        else:
            (path / file.name).symlink_to(file.resolve())
    return path


def shapes(*, circle="red", square="blue", size=(500, 300)):
    image = Image.new("RGB", size, "white")
    if circle:
        ImageDraw.Draw(image).ellipse((40, 60, 220, 240), circle)
    if square:
        ImageDraw.Draw(image).rectangle((290, 70, 450, 230), square)
    return image


def written(text, size=(520, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((24, 40), text, "black", ImageFont.load_default(44))
    return image


def prompt_of(folder, *turns):
    """The user's and the model's turns in turn, each a list of texts and pictures. Gives the pictures too."""
    messages = [
        {
            "role": ("user", "assistant")[number % 2],
            "content": [
                {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in turn
            ],
        }
        for number, turn in enumerate(turns)
    ]
    text = their_processor(folder).apply_chat_template(messages, add_generation_prompt=True)
    return text, [x for turn in turns for x in turn if not isinstance(x, str)]


@cache
def _their_model():
    return transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


def their_answer(folder, text, images, most):
    inputs = their_inputs(their_processor(folder), text, images)
    written = _their_model().generate(**inputs, do_sample=False, max_new_tokens=most)
    return written[0, inputs.input_ids.shape[1] :].tolist()


def our_answer(folder, text, images, most, weights="bf16"):
    checkpoint = choose_forms(open_checkpoint(folder), weights)[0]
    vision = record_vision(checkpoint, weights)
    backend, prompt, logits = prefilled(record_plan(checkpoint), vision, text, images, most)
    tokens = [int(logits.argmax())]
    while len(tokens) < most and tokens[-1] not in checkpoint.end_tokens:
        segment = Segment(tokens[-1:], len(prompt.tokens) + len(tokens) - 1, prompt.pages, [], 1)
        tokens.append(backend.run([segment]).top_ids.item(0, 0))
    return tokens
