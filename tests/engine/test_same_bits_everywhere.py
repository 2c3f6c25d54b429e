"""Same seed, same text, for every architecture and weight type. Each variant changes many things at once."""

from dataclasses import replace

import converted
import converter
import families
import numpy as np
import pytest
import tiny
from engine.rig import Oracle, bits, core_of, pages_in_use, settle, text, with_pages
from plans import CODED, random_weight

from forerun import LLM, SamplingParams, _native
from forerun.models import open_checkpoint

GREEDY = SamplingParams(max_tokens=10, temperature=0, logprobs=3, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.1, seed=5, repeat_penalty=1.2)
TURN = [*text(30), tiny.EOS]
# Answers cross the edge of a page, and every sliding window is passed.
PROMPTS = [text(1, 1), TURN + text(29, 2), TURN + text(31, 3), text(122, 4)]
PARAMS = [GREEDY, SEEDED, GREEDY, SEEDED]


@pytest.fixture(autouse=True)
def _empty_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))


def check(model, drafts, restart=True, **options):
    def run(llm):
        return llm.generate_many(PROMPTS, PARAMS)

    def same(outputs):
        return [bits(x) for x in outputs] == [bits(x) for x in alone]

    plain, alone = LLM(model, threads=1, draft="off", **options), []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        with plain._engine.paused() as engine:
            engine.runner.cache.clear()
        alone.append(plain.generate(prompt, params))
    texts = [prompt + x.token_ids for prompt, x in zip(PROMPTS, alone, strict=True)]
    assert plain.score(texts[-1])[-10:] == [x.logprob for x in alone[-1].logprobs]

    crowded = LLM(model, threads=2, draft="off", prefill_chunk=7, kv_layout="0213-0132", **options)
    Oracle(crowded, texts)
    assert same(outputs := run(crowded))
    assert 0 < sum(x.stats.accepted for x in outputs) < sum(x.stats.drafted for x in outputs)
    assert same(outputs := run(crowded))
    assert outputs[-1].stats.cached_tokens == 121

    drafted = {"draft": drafts, "draft_rows": 3, "attention_window": 8} | options
    drafted["disk_cache"] = "1GB" if restart else None
    tight = with_pages(model, 3, 4, threads=1, **drafted)
    assert same(outputs := run(tight))
    assert any(x.stats.preemptions for x in outputs)
    assert any(x.stats.accepted for x in outputs)
    settle()
    assert pages_in_use(tight) == 0

    if restart:
        core_of(tight).disk.close(flush=True)
        restarted = with_pages(model, 3, 4, threads=1, kv_layout="0132", **drafted)
        output = restarted.generate(PROMPTS[-1], PARAMS[-1])
        assert (bits(output), output.stats.cached_tokens) == (bits(alone[-1]), 121)

    for isa in _native.usable_isas()[1:]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FORERUN_ISA", isa)
            other = LLM(model, threads=1, draft="off", **options)
        assert bits(other.generate(PROMPTS[0], PARAMS[0])) == bits(alone[0])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_an_architecture_keeps_its_bits(family, tmp_path):
    eagle = families.write_eagle(tmp_path / "eagle")
    check(families.write(family, tmp_path / "model"), ["window", "self", eagle])


@pytest.mark.parametrize(
    "options",
    [{"weights": "bf16"}, {"weights": "q4", "kv": "q4", "recurrent_state": "f16"}, {"kv": "q8"}],
    ids=str,
)
def test_a_hybrid_with_its_head_keeps_its_bits(options, tmp_path):
    model = families.write(families.HYBRID, tmp_path, mtp=True)
    if "weights" not in options:  # its value heads are in another order
        model = converter.convert(model, tmp_path / "m.gguf", "Q8_0")
    check(model, ["auto", "mtp", "window"], **options)


@pytest.mark.parametrize("name", ["gemma4_experts", "gpt_oss", "nemotron_h", "qwen3_5_moe_text"])
def test_a_converted_file_keeps_its_bits_with_a_smaller_cache(name):
    kv = "f16" if name == "gemma4_experts" else "q8-q4"  # its heads of 16 cannot be quantized
    check(converted.FOLDER / f"{name}.gguf", ["auto", "window"], kv=kv, recurrent_state="f16")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows hold whole blocks of every form."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    folder = tiny.write_folder(tmp_path_factory.mktemp("wide"), max_position_embeddings=1024, **sizes)
    return replace(open_checkpoint(folder), format="gguf")


@pytest.mark.parametrize("form", CODED, ids=lambda form: form.value)
def test_a_weight_type_keeps_its_bits(form, wide):
    rng = np.random.default_rng(0)
    tensors = {
        name: replace(random_weight(rng, *x.shape, form, size=0.08), name=name) if len(x.shape) > 1 else x
        for name, x in wide.tensors.items()
    }
    check(replace(wide, tensors=tensors), ["window", "self"], restart=form is CODED[0])
