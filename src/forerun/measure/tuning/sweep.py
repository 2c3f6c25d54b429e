"""Every layout on the attention op alone, each in turns with the default."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from time import perf_counter

from forerun.measure.rounds import Figure, Finding, take_turns
from forerun.measure.synthetic import SyntheticCache, cold_pages, pool_pages, require_memory
from forerun.options import CACHE_LAYOUTS, COMPUTE_LAYOUTS, Switches
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE, PagedGroup

CountedProgress = Callable[[str, int, int], None]  # what is being done, how many are done, and of how many
PROMPT_SHARE = 0.75  # of a deep sequence's pages

_ROWS = (32, 1)  # in a step of prefill, and of decode
_TURNS = 3
_HOPELESS = 2  # times the default's time, at which one turn is enough
_LEAST_PAGES = 8


def likeliest_first() -> list[str]:
    """The default; orders with the dimension or the position innermost; of those, with both inside first."""
    return sorted(
        CACHE_LAYOUTS,
        key=lambda x: (x != Layouts().prompt, x[-1] not in "13", x[-2] not in "13", x[0] != "0"),
    )


def sweep_depth(shape: PagedGroup, depth: int) -> int:
    """A cache that is already cold ranks layouts as a deeper one would, and fills sooner."""
    return min(depth, max(cold_pages(shape), _LEAST_PAGES) * PAGE)


def sweep(
    shape: PagedGroup, group: int, depth: int, threads: int, seconds: float, progress: CountedProgress
) -> tuple[list[Finding], list[str]]:
    """Each layout's times over the default's, best first; and the layouts that there was no time for."""
    started, default, layouts = perf_counter(), Layouts(), likeliest_first()
    pages = pool_pages(shape, depth)
    require_memory(2 * pages * shape.page_bytes, "free some, or lower --depth")

    def filled(layout: str) -> SyntheticCache:
        return SyntheticCache(shape, group, pages, Layouts(default.compute, layout, layout), threads)

    def steps(cache: SyntheticCache, compute: str) -> list[float]:
        cache.backend.configure(compute, Switches())
        return [cache.seconds(depth, rows) for rows in _ROWS]

    def trial(layout: str) -> list[Finding]:
        cache = usual if layout == default.prompt else filled(layout)
        arms = {f"{x} {layout}": partial(steps, cache, x) for x in COMPUTE_LAYOUTS}
        own, base = list(arms), f"{default.compute} {default.prompt}"
        arms[base] = partial(steps, usual, default.compute)
        ratios: dict[str, list[list[float]]] = {name: [] for name in own}
        for number in range(_TURNS):
            turn = take_turns(arms, number)
            for name in own:
                ratios[name].append([a / b for a, b in zip(turn[name], turn[base], strict=True)])
            if all(min(turns[0]) > _HOPELESS for turns in ratios.values()):
                break
        figures = ([Figure.of(step) for step in zip(*turns, strict=True)] for turns in ratios.values())
        return [
            Finding(compute=compute, layout=layout, prefill=prefill, decode=decode)
            for compute, (prefill, decode) in zip(COMPUTE_LAYOUTS, figures, strict=True)
        ]

    progress("sweep: filling", 0, len(layouts))
    usual, found, done = filled(default.prompt), list[Finding](), 0
    steps(usual, default.compute)  # the first step of a size allocates
    while done < len(layouts) and (not done or perf_counter() - started < seconds):
        progress(f"sweep: {layouts[done]}", done, len(layouts))
        found += trial(layouts[done])
        done += 1
    return sorted(found, key=lambda row: _cost(row, row)), layouts[done:]


def finalists(swept: Sequence[Finding], count: int) -> list[Layouts]:
    """The default, and the `count` other pairs of layouts that promise most."""
    costs = {
        Layouts(prompt.compute, prompt.layout, decode.layout): _cost(prompt, decode)
        for prompt, decode in product(swept, repeat=2)
        if prompt.compute == decode.compute
    }
    costs.pop(Layouts(), None)
    return [Layouts(), *sorted(costs, key=costs.__getitem__)[:count]]


def _cost(prompt: Finding, decode: Finding) -> float:
    """Prefill reads prompt pages alone, and decoding reads both kinds."""
    decoding = PROMPT_SHARE * prompt.decode.median + (1 - PROMPT_SHARE) * decode.decode.median
    return float(prompt.prefill.median + decoding)
