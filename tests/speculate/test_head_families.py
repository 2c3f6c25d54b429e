"""Each family's MTP head, and each side file, leaves the text as it was."""

import shutil

import converted
import eagle_head
import families
import pytest
from engine.rig import bits, text

from forerun import LLM, SamplingParams

# So few tokens are likely that recycling is often right, where a random head seldom is.
NARROW = {
    "max_tokens": 20,
    "logprobs": 2,
    "ignore_eos": True,
    "logit_bias": dict.fromkeys((70, 71, 72), 20.0),
}
PARAMS = [SamplingParams(temperature=0, **NARROW), SamplingParams(temperature=1.0, seed=3, **NARROW)]
PROMPTS = [text(1, 1), text(55, 2)]


def check(model, draft, kind):
    plain = LLM(model, threads=1, draft="off").generate_many(PROMPTS, PARAMS)
    llm = LLM(model, threads=1, draft=[draft, "recycle"], draft_rows=8, prefill_chunk=24)
    outputs = [*llm.generate_many(PROMPTS, PARAMS), *llm.generate_many(PROMPTS, PARAMS)]  # cold, then cached
    assert [bits(x) for x in outputs] == [bits(x) for x in plain] * 2
    assert any(x.stats.accepted for x in outputs)
    assert any(x.stats.drafted_by.get(kind) for x in outputs)


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h", "qwen4_moe_text", "qwen4_text"])
def test_a_models_own_head_changes_no_bit(family, tmp_path):
    check(families.write(family, tmp_path, mtp=True), "mtp", "mtp")


@pytest.mark.parametrize("name", converted.MTP_FILES)
def test_an_mtp_side_file_changes_no_bit(name):
    check(converted.FOLDER / f"{name}.gguf", converted.HEADS / f"mtp-{name}.gguf", "mtp")


@pytest.mark.parametrize("draft", ["auto", "mtp"])
def test_a_side_file_is_found_beside_its_model(draft, tmp_path):
    shutil.copy(converted.HEADS / "mtp-glm4_moe_lite.gguf", tmp_path)
    check(shutil.copy(converted.FOLDER / "glm4_moe_lite.gguf", tmp_path), draft, "mtp")


def test_an_eagle_side_file_changes_no_bit():
    check(converted.FOLDER / "qwen3.gguf", converted.HEADS / "eagle3-qwen3.gguf", "eagle")


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])  # the second has a window of its own
def test_an_eagle_head_with_the_speculators_defaults_changes_no_bit(family, tmp_path):
    def among_the_likely(tensors):
        tensors["d2t"][:] = 70

    head = families.write_eagle(
        tmp_path / "head", guessed=16, edit=among_the_likely, **eagle_head.SPECULATORS
    )
    check(families.write(family, tmp_path / "model"), head, "eagle")
