"""What a benchmark ran with, as every report gives it."""

from forerun.backends.cpu import chosen_isa
from forerun.engine import Engine
from forerun.measure.internals import runner_of
from forerun.measure.rounds import Finding
from forerun.options import Options
from forerun.plan.layout import Layouts
from forerun.runtime.machine import cpu_name, usable_threads
from forerun.runtime.profile import named_layouts


def of_model(model: str, engine: Engine, rounds: int) -> Finding:
    facts = Finding(
        model=model, weights=engine.weights, kv=engine.options.kv, layouts=runner_of(engine).layouts
    )
    return facts.plus(cpu=cpu_name(), isa=chosen_isa(), threads=engine.threads, rounds=rounds)


def of_synthetic(options: Options, types: list[str], rounds: int) -> Finding:
    """With no model there is no profile, so auto is the untuned default."""
    layouts, threads = named_layouts(options, Layouts()), options.threads or usable_threads()
    facts = Finding(model=None, weights=None, kv=", ".join(types), layouts=layouts)
    return facts.plus(cpu=cpu_name(), isa=chosen_isa(), threads=threads, rounds=rounds)
