"""What sliding windows save, in the cache and in the memory budget."""

import families
import pytest
from engine.rig import bits, core_of, text, watch, with_pages

from forerun import LLM, ForerunError, SamplingParams
from forerun.options import Options
from forerun.plan.shapes import PAGE
from forerun.runtime.memory import Footprint, divide

PARAMS = SamplingParams(max_tokens=8, temperature=0, logprobs=1, ignore_eos=True)


def test_gemma_3_4bs_layers_take_under_a_quarter_of_a_whole_cache_at_32_windows(tmp_path):
    """Its 34 layers and their pattern, at a quarter of its window and of 32K, with the narrowest heads."""
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 34, "sliding_window": 256, "sliding_window_pattern": 6}
    folder = families.write("gemma3_text", tmp_path, max_position_embeddings=8192, **narrow, **layers)
    llm, prompt = LLM(folder, threads=1, draft="off"), text(8192 - 8)
    first = llm.generate(prompt, PARAMS)
    runner = core_of(llm).runner
    held = sum(pool.taken * pool.page_bytes for pool in runner.cache.pools)
    assert held < 0.25 * 8192 // PAGE * runner.plan.cache.page_bytes

    again = llm.generate(prompt, PARAMS)
    assert (again.stats.cached_tokens, bits(again)) == (len(prompt) - 1, bits(first))


def test_a_model_whose_every_layer_slides_reaches_its_context_in_the_memory_of_one_window(tmp_path):
    folder = families.write("mistral", tmp_path, max_position_embeddings=100_000)
    llm = LLM(folder, threads=1, draft="off", memory="3MB")
    cache = core_of(llm).runner.cache
    assert llm.context == 100_000
    prompt = text(2 * PAGE * cache.windows[0].pool.limit)
    assert bits(llm.generate(prompt, PARAMS)) == bits(LLM(folder, threads=1).generate(prompt, PARAMS))


def test_sequences_that_share_a_window_run_together_in_the_memory_of_one(tmp_path):
    folder = families.write("mistral", tmp_path, sliding_window=4096, max_position_embeddings=8192)
    llm, running = with_pages(folder, 28, threads=1), []
    watch(llm, lambda step: running.append(llm._engine.status().running))
    params = SamplingParams(max_tokens=30, ignore_eos=True)
    llm.generate_many([text(1000) + [i + 3] * 5 for i in range(8)], params)
    assert max(running) == 8


def test_the_status_tells_of_the_fullest_pool(tmp_path):
    llm, seen = with_pages(families.write("gemma3_text", tmp_path), 100, window_pages=12, threads=1), []
    watch(llm, lambda step: seen.append(llm._engine.status()))
    llm.generate(text(100), PARAMS)
    assert (seen[0].pages_used, seen[0].pages_limit) == (2, 12)


# A page of the full layers takes 5 bytes and one of the sliding layers 29; a sequence holds 22 of those.
@pytest.mark.parametrize(
    ("budget", "asked", "limits"),
    [
        (34 * 10, None, (10, 10)),  # too small for a window to pass
        (34 * 128, None, (580, 50)),  # a quarter of a whole cache of 512 pages; windows take a third
        (5 * 512 + 29 * 22, 512, (512, 22)),
        (34 * 4096, None, (4096, 4096)),
    ],
)
def test_full_pages_and_window_pages_share_one_budget(budget, asked, limits):
    options = Options(context=asked and asked * PAGE)
    found = divide(budget, [Footprint(0, 5, 29, 0)], 22, options.context or 2048 * PAGE, "m", options)
    assert (found.pages, found.window_pages) == limits


def test_a_context_with_no_room_for_one_window_is_refused():
    with pytest.raises(ForerunError, match="m with a context of 32768 needs"):
        divide(5 * 512 + 29 * 21, [Footprint(0, 5, 29, 0)], 22, 32768, "m", Options(context=32768))
