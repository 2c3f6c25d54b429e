"""The trained SmolVLM on one tile. tests/trained has more pictures, and whole ones."""

from smolvlm import our_answer, prompt_of, their_answer, with_pixels, written
from vision import their_processor


def test_in_bf16_it_reads_a_text_as_in_transformers(tmp_path):
    folder = with_pixels(tmp_path, do_image_splitting=False)
    text, images = prompt_of(folder, [written("Gate 47"), "What does it say?"])
    ours = our_answer(folder, text, images, 8)
    assert ours == their_answer(folder, text, images, 8)
    assert "Gate 47" in their_processor(folder).decode(ours)
