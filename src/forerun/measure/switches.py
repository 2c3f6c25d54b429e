"""An optimisation on and off: how much it gains, and that it changes no result."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from forerun.measure import conditions
from forerun.measure.arm import OwnArm, greedy
from forerun.measure.depth import load_deep
from forerun.measure.report import Report
from forerun.measure.rounds import Figure, Finding, Progress, Rounds
from forerun.measure.settings import SwitchSettings, one_depth
from forerun.measure.speed import DEPTH
from forerun.options import Options, Switches

Workpiece = tuple[str, Callable[[Switches], tuple[float, object]]]  # a title; what gives seconds and a result


def run(model: str, options: Options, settings: SwitchSettings, progress: Progress) -> Report:
    assert settings.ab is not None
    depth = one_depth(settings.depth) or max(settings.prefill_tokens, DEPTH)
    progress("loading")
    engine, prompt = load_deep(model, options, settings, depth)
    own, rounds = OwnArm(engine), Rounds(settings.rounds, progress)

    def request(steps: int, kept: int, switches: Switches) -> tuple[float, object]:
        engine.set_switches(switches)
        # With a top_k, as most requests have, so that the prefilter has something to prove.
        sampled = replace(greedy(steps + 1), temperature=0.8, top_k=40, seed=0, logprobs=1)
        arrivals, output = own.stream(prompt, sampled, kept)
        return arrivals[-1] - (arrivals[0] if steps else 0), (output.token_ids, output.logprobs)

    progress(f"filling the cache with {depth} tokens")
    own.prefill(prompt)
    steps, last = settings.decode_tokens, min(settings.prefill_tokens, depth)
    works = {
        "decode": (f"decode of {steps} tokens at {depth}", partial(request, steps, depth - 1)),
        "prefill": (f"prefill of {last} tokens up to {depth}", partial(request, 0, depth - last)),
    }
    wanted = [work for name, work in works.items() if settings.wants(name)]
    return compare(settings.ab, wanted, rounds, conditions.of_model(model, engine, rounds.count))


def compare(switch: str, works: Iterable[Workpiece], rounds: Rounds, ran: Finding) -> Report:
    sides = {"on": Switches(), "off": replace(Switches(), **{switch.replace("-", "_"): False})}
    rows = []
    for title, work in works:
        found = rounds.run(title, {name: partial(work, switches) for name, switches in sides.items()})
        on, off = (Figure.of(seconds for seconds, _ in samples) for samples in found.values())
        first, *others = (result for samples in found.values() for _, result in samples)
        same = all(other == first for other in others)
        rows.append(
            Finding(work=title, on_seconds=on, off_seconds=off, speedup=off.over(on), same_result=same)
        )
        del work  # it may hold a cache, which must go before the next is made
    report = Report(conditions=ran, switch=switch, comparisons=rows)
    report.heading(ran)
    report.table(f"{switch}, on and off", rows, speedup="speed, on over off")
    report.fail_if_changed(f"{switch} CHANGED THE RESULT", (row.work for row in rows if not row.same_result))
    return report
