"""SmolVLM's greedy answers about pictures, against transformers'."""

import numpy as np
import pytest
from smolvlm import our_answer, prompt_of, shapes, their_answer, with_pixels, written
from vision import picture_rows, their_processor

from forerun.models import open_checkpoint, record_vision

pytestmark = [pytest.mark.timeout(1800)]
ONE_TILE, THREE_TILES = {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}
INVOICE = written("Invoice 4821\nTotal: 97.50")
# A processor's settings, a chat, and words of the right answer.
CHATS = {
    "shapes": (ONE_TILE, [[shapes(), "Describe the shapes and their colors."]], "red blue"),
    "tiled text": (THREE_TILES, [[INVOICE, "Read all the text."]], "4821"),
    "two at once": (ONE_TILE, [[written("North"), written("Seven"), "Which words do they show?"]], ""),
    "two turns": (
        ONE_TILE,
        [
            [shapes(square=None), "What color is the circle?"],
            ["Red."],
            [shapes(circle=None, square="green"), "What color is the square in this one?"],
        ],
        "green",
    ),
    "as published": ({}, [[written("Platform 9", (900, 130)), "What does it say?"]], "platform"),
}


@pytest.mark.parametrize("chat", CHATS)
def test_in_bf16_the_answer_is_transformers_and_in_q8_it_is_right(tmp_path, chat):
    settings, turns, words = CHATS[chat]
    folder = with_pixels(tmp_path, **settings)
    asked = folder, *prompt_of(folder, *turns), 32
    theirs, exact, rounded = their_answer(*asked), our_answer(*asked), our_answer(*asked, "auto")
    answers = their_processor(folder).batch_decode([theirs, rounded])
    print(f"{chat}: {answers[0]!r}, and in q8 {'the same' if rounded == theirs else repr(answers[1])}")
    assert exact == theirs
    assert all(word in answer.lower() for word in words.split() for answer in answers)


def test_in_q8_the_rows_keep_a_mean_cosine_of_0_999(tmp_path):
    checkpoint = open_checkpoint(with_pixels(tmp_path, **ONE_TILE))
    exact, rounded = (picture_rows(record_vision(checkpoint, x), shapes(), INVOICE) for x in ("bf16", "auto"))
    cosines = (exact * rounded).sum(axis=1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rounded, axis=1)
    print(f"cosine: mean {cosines.mean():.5f}, least {cosines.min():.4f}")
    assert cosines.mean() > 0.999
