"""An optimisation on and off: how much it gains, and that it changes no result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from forerun.measure.arm import OwnArm
from forerun.measure.bench import DEPTH
from forerun.measure.cache import conditions
from forerun.measure.cache.attention import DEPTHS, ROWS, SHAPES
from forerun.measure.cache.depth import load_deep
from forerun.measure.cache.report import Comparison, SwitchReport
from forerun.measure.cache.synthetic import SyntheticCache, pool_pages, require_memory
from forerun.measure.rounds import Figure, Rounds
from forerun.measure.settings import ROUNDS, BenchSettings, LongContext
from forerun.options import Options, Switches
from forerun.plan.shapes import CacheShape
from forerun.sampling.params import SamplingParams

_LAYERS = 8  # of a synthetic cache: a scan can only be shared between layers
_Work = Callable[[Switches], tuple[float, object]]  # gives its seconds and its result


def bench_switch(
    model: str,
    options: Options,
    settings: BenchSettings,
    wanted: LongContext,
    progress: Callable[[str], None],
) -> SwitchReport:
    assert wanted.ab is not None
    [depth] = wanted.depths or [max(settings.prefill_tokens, DEPTH)]
    progress("loading")
    llm, prompt = load_deep(model, options, settings, depth)
    own, runner, rounds = OwnArm(llm), llm._runner, Rounds(settings.rounds or ROUNDS, progress)

    def request(steps: int, kept: int, switches: Switches) -> tuple[float, object]:
        with llm._driver.paused():
            llm._intake.prefilter = switches.prefilter
            if configure := getattr(runner.backend, "configure", None):  # the reference has no switches
                configure(runner.layouts.compute, switches)
        arrivals, output = own.stream(prompt, _sampled(steps + 1), kept)
        return arrivals[-1] - (arrivals[0] if steps else 0), (output.token_ids, output.logprobs)

    progress(f"filling the cache with {depth} tokens")
    own.prefill(prompt)
    steps, last = settings.decode_tokens, min(settings.prefill_tokens, depth)
    works = {
        "decode": (f"decode of {steps} tokens at {depth}", partial(request, steps, depth - 1)),
        "prefill": (f"prefill of {last} tokens up to {depth}", partial(request, 0, depth - last)),
    }
    return SwitchReport(
        conditions=conditions.of_model(model, llm, rounds.count),
        switch=wanted.ab,
        comparisons=[_compare(wanted.ab, *works[name], rounds) for name in works if settings.wants(name)],
    )


def bench_attention_switch(
    options: Options, settings: BenchSettings, wanted: LongContext, progress: Callable[[str], None]
) -> SwitchReport:
    assert wanted.ab is not None
    types, depths = wanted.types(options), wanted.depths or DEPTHS[:1]
    rounds = Rounds(settings.rounds or ROUNDS, progress)
    setting = conditions.of_synthetic(options, types, rounds.count)
    shapes = {
        (heads, kv): CacheShape(_LAYERS, heads.kv_heads, heads.head_size).stored_as(kv)
        for heads, kv in product(wanted.shapes or SHAPES, types)
    }
    require_memory(max(pool_pages(x, depths[-1]) * x.page_bytes for x in shapes.values()), "lower --depth")

    def step(cache: SyntheticCache, depth: int, rows: int, switches: Switches) -> tuple[float, object]:
        cache.backend.configure(setting.layouts.compute, switches)
        return cache.seconds(depth, rows), cache.output(depth, rows)

    comparisons = []
    for (heads, kv), shape in shapes.items():
        progress(f"{heads}: filling the {kv} cache")
        pages = pool_pages(shape, depths[-1])
        cache = SyntheticCache(shape, heads.group, pages, setting.layouts, setting.threads)
        for depth, rows in product(depths, ROWS):
            title = f"{heads} {kv} at {depth}, rows: {rows}"
            comparisons.append(_compare(wanted.ab, title, partial(step, cache, depth, rows), rounds))
        del cache  # before the next is made
    return SwitchReport(conditions=setting, switch=wanted.ab, comparisons=comparisons)


def _compare(switch: str, title: str, work: _Work, rounds: Rounds) -> Comparison:
    off = replace(Switches(), **{switch.replace("-", "_"): False})
    found = rounds.run(title, {"on": partial(work, Switches()), "off": partial(work, off)})
    on_seconds, off_seconds = (Figure.of(seconds for seconds, _ in found[arm]) for arm in ("on", "off"))
    first, *others = (result for samples in found.values() for _, result in samples)
    return Comparison(
        work=title,
        on_seconds=on_seconds,
        off_seconds=off_seconds,
        speedup=off_seconds.over(on_seconds),
        same_result=all(other == first for other in others),
    )


def _sampled(tokens: int) -> SamplingParams:
    """With a top_k, as most requests have, so that the prefilter has something to prove."""
    return SamplingParams(
        max_tokens=tokens, temperature=0.8, top_k=40, repeat_penalty=1, seed=0, logprobs=1, ignore_eos=True
    )
