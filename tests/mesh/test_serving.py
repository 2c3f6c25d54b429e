"""Two devices under the engine and the server, where pages are shared, freed and written again."""

from engine.rig import bits, preempt_at, text
from server.rig import Server, read_metrics

from forerun import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=24, temperature=1.0, seed=3, logprobs=1, ignore_eos=True)
LOSSY = {"threads": 1, "attention_speculation": 0.8, "attention_window": 16}


def test_a_batch_with_a_shared_prefix_and_a_preemption_gives_one_devices_bits(tiny_folder):
    prompts = [text(150), text(150)[:140] + text(9, 1)]
    one = LLM(tiny_folder, **LOSSY, devices="cpu")
    expected = [one.generate(prompt, PARAMS) for prompt in prompts]
    two = LLM(tiny_folder, **LOSSY, prefill_chunk=64)
    two.generate(prompts[0], SamplingParams(max_tokens=1))
    preempt_at(two, 15)
    found = two.generate_many(prompts, PARAMS)
    assert sum(x.stats.preemptions for x in found) == 1
    assert all(x.stats.cached_tokens >= 128 for x in found)
    for ours, theirs in zip(found, expected, strict=True):
        assert bits(ours) == bits(theirs)
        assert ours.stats.attention_hit_rates == theirs.stats.attention_hit_rates
        assert 0 < sum(ours.stats.attention_hit_rates) < 2


def test_the_servers_metrics_count_each_layers_hits(tiny_folder):
    server = Server(LLM(tiny_folder, **LOSSY, devices="cpu"))
    try:
        body = {"prompt": text(150), "max_tokens": 24, "temperature": 0, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).status_code == 200
        metrics = read_metrics(server.http)
    finally:
        server.close()
    stats = server.llm.generate(
        text(150), SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
    ).stats
    assert metrics["attention_rows_total"] == stats.attention_rows == 23
    rates = [metrics[f"attention_hits_total {layer}"] / 23 for layer in (0, 1)]
    assert rates == stats.attention_hit_rates != [0, 0]
