"""What a measurement of the cache ran with."""

from forerun.backends.cpu import chosen_isa
from forerun.llm import LLM
from forerun.measure.cache.report import Conditions
from forerun.options import Options, pair
from forerun.plan.layout import Layouts
from forerun.runtime.machine import cpu_name, usable_threads


def of_model(model: str, llm: LLM, rounds: int) -> Conditions:
    return Conditions(
        model=model,
        weights=llm._weights,
        kv=llm._options.kv,
        layouts=llm._runner.layouts,
        cpu=cpu_name(),
        isa=chosen_isa(),
        threads=llm._runner.threads,
        rounds=rounds,
    )


def of_synthetic(options: Options, types: list[str], rounds: int) -> Conditions:
    """With no model there is no profile, so auto is the untuned default."""
    usual = Layouts()
    compute = usual.compute if options.compute_layout == "auto" else options.compute_layout
    pages = (usual.prompt, usual.decode) if options.kv_layout == "auto" else pair(options.kv_layout)
    return Conditions(
        model=None,
        weights=None,
        kv=", ".join(types),
        layouts=Layouts(compute, *pages),
        cpu=cpu_name(),
        isa=chosen_isa(),
        threads=options.threads or usable_threads(),
        rounds=rounds,
    )
